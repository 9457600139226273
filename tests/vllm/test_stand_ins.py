import os
import subprocess
import sys

WORKER = """
import time, vllm_cpu_stand_ins
vllm_cpu_stand_ins.end_with_the_tests()
print(flush=True)
time.sleep(60)
"""


def test_a_worker_ends_when_the_tests_are_killed():
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as tests:
        settings = os.environ | {"UNWEIGHT_TESTS_PID": str(tests.pid)}
        command = [sys.executable, "-c", WORKER]
        with subprocess.Popen(command, env=settings, stdout=subprocess.PIPE) as worker:
            assert worker.stdout.readline() and worker.poll() is None
            tests.kill()
            assert worker.wait(30) == 1
