import re
import signal

import httpx

from tests.harness import wait_until


def test_demo_shows_retry_dead_letter_and_replay(shf, tmp_path):
    temp_directory = tmp_path / "temp"
    temp_directory.mkdir()
    demo = shf.start("demo", env={"TMPDIR": str(temp_directory)})
    expected_lines = [
        "order 3, attempt 3: 200",
        "order 5, attempt 1: 422",
        "dead letter",
        "order 5, attempt 1: 200",
    ]
    wait_until(lambda: all(line in demo.stderr for line in expected_lines), state=demo.format_report)
    page_url = re.search(r"in a browser: +(http://[\d.:]+/)", demo.stderr)[1]
    assert httpx.get(f"{page_url}api/status", trust_env=False).json()[0]["delivered"] > 0
    demo.stop(signal.SIGINT)
    assert list(temp_directory.iterdir()) == []
