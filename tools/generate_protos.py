"""Generates the Python code for every protos/*.proto. With --check, only reports what is out of date."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PROTOS = ROOT / "protos"
COMPILER = ROOT / "build" / "protoc"

# Generated code refuses a protobuf runtime older than its compiler, so this matches the floor in pyproject.toml.
# It is installed apart from the project's environment, where it would hold protobuf back.
VERSION = "1.68.1"

# Protobuf's registry of file names is process-wide, so ours carry the package's name.
REGISTERED_AS = "farhand/protos"

# protoc writes stubs that strict mypy rejects, such as a bare `Mapping`.
STUB_HEADER = "# mypy: ignore-errors\n"


def install_compiler() -> None:
    if not (COMPILER / f"grpcio_tools-{VERSION}.dist-info").is_dir():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--upgrade"]
        subprocess.run([*pip, "--no-deps", "--target", str(COMPILER), f"grpcio-tools=={VERSION}"], check=True)


def generate() -> dict[Path, str]:
    """What each generated file should hold."""
    sources = [f"{REGISTERED_AS}/{path.name}" for path in sorted(PROTOS.glob("*.proto"))]
    with tempfile.TemporaryDirectory() as out:
        protoc = [sys.executable, "-m", "grpc_tools.protoc", f"--proto_path={REGISTERED_AS}={PROTOS}"]
        environment = {**os.environ, "PYTHONPATH": str(COMPILER)}
        subprocess.run([*protoc, "--python_out=.", "--pyi_out=.", *sources], cwd=out, env=environment, check=True)
        return {
            PROTOS / path.name: (STUB_HEADER if path.suffix == ".pyi" else "") + path.read_text()
            for path in sorted(Path(out, REGISTERED_AS).iterdir())
        }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="change nothing, and fail if a file is out of date")
    check = parser.parse_args().check
    try:
        install_compiler()
        wanted = generate()
    except subprocess.CalledProcessError as error:
        return error.returncode
    outdated = [path for path, text in wanted.items() if not path.exists() or path.read_text() != text]
    outdated += [path for path in PROTOS.glob("*_pb2.py*") if path not in wanted]
    for path in outdated:
        if check:
            print(f"{path.relative_to(ROOT)} is out of date. Run: python tools/generate_protos.py", file=sys.stderr)
        elif path in wanted:
            path.write_text(wanted[path])
        else:
            path.unlink()
    return 1 if check and outdated else 0


if __name__ == "__main__":
    sys.exit(main())
