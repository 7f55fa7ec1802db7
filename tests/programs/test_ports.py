import subprocess
import sys

from rankwatch.demo.processes import free_port


def test_a_port_that_nobody_has_bound_yet_is_not_given_out_again():
    port = free_port()
    code = f"from rankwatch.demo.processes import free_port; print(free_port({port}))"
    assert int(subprocess.check_output([sys.executable, "-c", code])) != port
    assert free_port(port) != port
