"""Logging in: ssh's command line, the script that finds farhand on a host, and what to say if either fails."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import shlex
import sys
from pathlib import Path

from farhand.cluster.launch.ssh.hosts import Host
from farhand.cluster.launch.ssh.messages import PROTOCOL
from farhand.protos.version import VERSION

LOGGED_IN = "farhand: logged in"
_TRIED, _NONE_FITS = "farhand: tried ", "farhand: none fits"
_CONNECT_SECONDS = 10
_ENVIRONMENTS = (".local", ".venv", "*", "*/.venv", "*/envs/*", ".conda/envs/*", ".virtualenvs/*")

# sh reads all of this before it runs any, so what follows on stdin is left for the agent.
_SCRIPT = """{{
printf '\\n%s\\n' '{logged_in}'
try() {{
    command -v "$1" >/dev/null 2>&1 || return 0
    said=$("$@" _agent --version 2>&1 </dev/null)
    case $said in *', with protocol {protocol}') exec "$@" _agent ;; esac
    printf '\\n%s%s\\t%s\\n' '{tried}' "$1" "$(printf '%s\\n' "$said" | tail -n 1)"
}}
place() {{
    if [ -d "$1" ]; then set -- "$1/bin/python"; fi
    case ${{1##*/}} in farhand*) try "$1" ;; *) try "$1" -P -m farhand ;; esac
}}
{places}
printf '\\n%s\\n' '{none_fits}'
exit 1
}}
"""
# conda and its like set themselves up only in a shell that is interactive.
_ASK_THE_LOGIN_SHELL = (
    """place "$("${SHELL:-sh}" -l -i -c 'echo; command -v farhand' 2>/dev/null </dev/null"""
    """ | grep '^/.*/farhand$' | tail -n 1)\""""
)

# What ssh says, what that means, and the cure.
_REFUSALS = (
    (
        "IDENTIFICATION HAS CHANGED",
        "shows another host key than the one that ssh knows",
        "If you know why it changed, remove the old one with 'ssh-keygen -R'.",
    ),
    ("Host key verification failed", "has a host key that ssh does not know", "Run '{ssh}' once, and accept it."),
    (
        r"Permission denied \(|Too many authentication failures",
        "refuses your ssh key",
        "'{ssh}' must log in without asking anything: install your key with ssh-copy-id, or unlock it with ssh-add.",
    ),
    (
        "Could not resolve hostname",
        "is a name that ssh cannot resolve",
        "Check its spelling, or give it a HostName in ~/.ssh/config.",
    ),
)


@dataclasses.dataclass(frozen=True)
class Login:
    ssh: list[str]  # The user's command. ssh keeps the first value that it gets for an option, so theirs win.
    python: str | None
    silence: float  # How long either end may hear nothing before it gives the other up.

    def command(self, host: Host, *more: str) -> list[str]:
        """The remote command is one word, which means the same to any login shell. The rest goes over stdin."""
        options = {
            "BatchMode": "yes",
            "ConnectTimeout": _CONNECT_SECONDS,
            "ServerAliveInterval": max(1, round(self.silence / 2)),
            "ServerAliveCountMax": 3,
            "ControlMaster": "no",  # It still uses a master that is there, but leaves none behind.
            "ClearAllForwardings": "yes",
            "RemoteCommand": "none",
        }
        flags = [word for name, value in options.items() for word in ("-o", f"{name}={value}")]
        *login, name = host.destination
        return [*self.ssh, *more, "-T", "-x", *flags, *login, "--", name, "sh"]

    def script(self, host: Host) -> bytes:
        if given := host.python or self.python:
            places = [f"place {_quoted(given)}"]
        else:
            own = [sys.executable]
            with contextlib.suppress(ValueError, RuntimeError):
                own.append(f"~/{Path(sys.executable).relative_to(Path.home())}")
            usual = [*map(_quoted, own), "farhand", "python3", *(f'"$HOME"/{x}/bin/farhand' for x in _ENVIRONMENTS)]
            places = [f'for each in {" ".join(usual)}; do place "$each"; done', _ASK_THE_LOGIN_SHELL]
        marks = {"logged_in": LOGGED_IN, "tried": _TRIED, "none_fits": _NONE_FITS}
        return os.fsencode(_SCRIPT.format(protocol=PROTOCOL, places="\n".join(places), **marks))

    def explain(self, host: Host, printed: list[str], complaints: list[str]) -> str:
        """Why no agent answered, from the lines of ssh's stdout and stderr. The host is the sentence's subject."""
        ssh = shlex.join([*self.ssh, *host.destination])
        if _NONE_FITS in printed:
            tried = (line.removeprefix(_TRIED).partition("\t") for line in printed if line.startswith(_TRIED))
            return _why_none_fits({place: said for place, _, said in tried}, host.python or self.python)
        # A jump host's complaint comes before the last, which says only that the connection closed.
        telling = [line for line in complaints if not re.match(r"kex_exchange|Connection closed by UNKNOWN", line)]
        said = (telling or complaints or [line for line in printed if line != LOGGED_IN] or ["no answer"])[-1][:300]
        if LOGGED_IN in printed:
            return f"let ssh in, but farhand did not start there ({said}). Try it by hand, or give --remote-python."
        for pattern, problem, cure in _REFUSALS:
            if any(re.search(pattern, line) for line in complaints):
                return f"{problem} ({said.rstrip('.')}). {cure.format(ssh=ssh)}"
        cure = f"Check that it is up, and that '{ssh} true' works."
        if host.slots == 22 or host.slots >= 222:
            cure += f" If {host.slots} is a port and not a number of workers, write ssh://{host}:{host.slots}."
        return f"cannot be reached over ssh ({said.rstrip('.')}). {cure}"


def _quoted(path: str) -> str:
    return '"$HOME"/' + shlex.quote(path[2:]) if path.startswith("~/") else shlex.quote(path)


def _why_none_fits(tried: dict[str, str], given: str | None) -> str:
    elsewhere = "or name the Python that has it with --remote-python PATH."
    for place, said in tried.items():
        if said.endswith("off Linux"):
            return "does not run Linux, which --ssh needs. Start 'farhand worker' there by hand."
        if "with protocol" in said or "invalid choice" in said:
            theirs = said if "with protocol" in said else "an older farhand"
            ours = f"this machine has farhand {VERSION}, with protocol {PROTOCOL}"
            return f"has {theirs} ({place}), but {ours}. Install the same version there, {elsewhere}"
    for place, said in tried.items():
        # A Python before 3.11 knows no -P, and ends by offering its help.
        if not re.search(r"No module named '?farhand|-h' for more information", said):
            return f"cannot run farhand ({place}: {said[:300] or 'no output'}). Install it there again, {elsewhere}"
    if given and not tried:
        return f"has no program {given}. Give --remote-python the path of a Python there that has farhand."
    where = f"in {given}" if given else "on its PATH or in the usual places"
    return f"lacks farhand {where}. Install it there with pip, in Python 3.11 or later, {elsewhere}"
