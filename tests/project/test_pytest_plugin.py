"""The fixtures that users get, in pytest runs of their own."""

import re

from support import ROOT

pytest_plugins = ["pytester"]


def run(pytester, source, *arguments):
    pytester.makepyfile(source)
    others = "-p", "no:hypothesispytest", "-p", "no:zarr"
    return pytester.runpytest_subprocess("--strict-markers", *others, *arguments, timeout=100)


def test_the_examples_in_the_docs_pass(pytester):
    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / "docs/testing.md").read_text(), re.DOTALL | re.MULTILINE)
    source = "\n\n".join(blocks)
    assert "def test_" in source
    run(pytester, source).assert_outcomes(passed=source.count("def test_"))


def test_a_run_that_does_not_use_the_plugin_loads_and_starts_nothing(pytester):
    source = """
        import sys

        def test_plain(request):
            assert request.config.pluginmanager.has_plugin("farhand")
            assert not {"numpy", "grpc", "google.protobuf", "msgpack", "farhand.client"} & set(sys.modules)
            assert not [name for name in request.fixturenames if "farhand" in name]
    """
    run(pytester, source, "-W", "error").assert_outcomes(passed=1)


def test_markers_choose_jobs_and_options_and_proxies_stay_through_changes_and_end_with_the_test(pytester):
    source = """
        import os, socket, threading
        import pytest
        import farhand as fh

        pytestmark = pytest.mark.farhand({"worker": 5}, memory_limit="1MiB", default_device="/job:ps", lease=30)
        PS = "/job:ps/task:0"
        pids = []

        @pytest.mark.farhand(jobs={"ps": 1}, failure_timeout=30)
        def test_options_and_changes(fault_proxy, farhand_cluster, farhand_context):
            proxy = fault_proxy(PS)
            assert fault_proxy(fh.Device(PS)) is proxy
            x = fh.ones(2)
            assert [x.device] == farhand_context.devices("/job:ps")
            assert farhand_context.devices("/job:worker") == []
            with pytest.raises(fh.errors.ResourceExhaustedError):
                fh.ones(1 << 20).numpy()

            added = farhand_cluster.add("worker")
            assert x.to_device(added).tolist() == [1, 1]
            farhand_cluster.restart(PS)
            with pytest.raises(fh.errors.StaleHandleError, match="restarted"):
                x.numpy()
            proxy.blackhole()
            with pytest.raises(TimeoutError):
                fh.ones(2).numpy(timeout=0.2)
            proxy.heal()
            farhand_cluster.replace(PS)
            proxy.blackhole()
            assert fh.ones(2).tolist() == [1, 1]

            pids.extend([farhand_cluster.pid(PS), farhand_cluster.pid(added)])
            farhand_context.close()
            farhand_cluster.remove(added)

        def test_a_plain_address_starts_no_cluster(fault_proxy, request):
            with socket.create_server(("127.0.0.1", 0)) as listener:
                proxy = fault_proxy(f"127.0.0.1:{listener.getsockname()[1]}")
                with socket.create_connection(("127.0.0.1", int(proxy.address.split(":")[1]))) as near:
                    near.sendall(b"x")
                    with listener.accept()[0] as far:
                        assert far.recv(1) == b"x"
            assert "farhand_cluster" not in request.fixturenames

        def test_nothing_is_left():
            assert len(pids) == 2
            for pid in pids:
                with pytest.raises(ChildProcessError):
                    os.waitpid(pid, os.WNOHANG)
            assert [thread.name for thread in threading.enumerate() if "farhand" in thread.name] == []
    """
    run(pytester, source).assert_outcomes(passed=3)


def test_mistakes_are_errors_that_name_the_cause(pytester):
    source = """
        import pytest
        import farhand as fh

        @pytest.mark.farhand(memory_limt=1)
        def test_misspelled(farhand_context): ...

        @pytest.mark.farhand({"ps": 1}, {"worker": 1})
        def test_two_sets_of_jobs(farhand_cluster): ...

        @pytest.mark.farhand({"ps": 1})
        def test_an_unseen_failed_update(farhand_context):
            fh.Variable([0], device="/job:ps").scatter_add([5], [1])
    """
    result = run(pytester, source)
    result.assert_outcomes(passed=1, errors=3)
    result.stdout.fnmatch_lines(
        ["E *'memory_limt' is not a worker option*", "E *takes the jobs once*", "E *variable was not updated*"]
    )
