"""Starts a server, reads two epochs from a second process, and shows what happened. `make demo` runs this.

python examples/demo.py [FOLDER]
"""

import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

FEEDLINE = [sys.executable, "-m", "feedline"]
EXAMPLES = Path(__file__).parent
PICTURE = Path("out/batch.png")


def queue_depths(metrics_url: str, pipeline: str) -> dict[str, float]:
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(metrics_url) as response:
        families = text_string_to_metric_families(response.read().decode())
    samples = [sample for family in families if family.name == "feedline_queue_depth" for sample in family.samples]
    return {sample.labels["queue"]: sample.value for sample in samples if sample.labels["pipeline"] == pipeline}


def train_and_watch(summary: str) -> int:
    name = summary.partition(":")[0]
    target, metrics_url = re.findall(r"^(?:Serving on|Metrics at) (\S+)", summary, re.MULTILINE)
    depths: list[dict[str, float]] = []
    with subprocess.Popen([sys.executable, EXAMPLES / "trainer.py", target, name]) as trainer:
        while not depths or trainer.poll() is None:
            depths.append(queue_depths(metrics_url, name))
            time.sleep(0.05)
    if trainer.returncode:
        return trainer.returncode
    pending, ready = (max(depth[queue] for depth in depths) for queue in ("pending", "ready"))
    print(f"Queue depth at its highest: {pending:.0f} batches pending, {ready:.0f} ready", flush=True)

    PICTURE.parent.mkdir(exist_ok=True)
    peek = [*FEEDLINE, "peek", target, name, "--shuffle", "--batch-size", "18", "--image", str(PICTURE)]
    subprocess.run(peek, check=True, stdout=subprocess.DEVNULL)
    print(f"A picture of one batch is in {PICTURE}")
    return 0


def main(data: str | None = None) -> int:
    with tempfile.TemporaryDirectory() as scratch:
        if data is None:
            print("Drawing some labelled JPEGs. To use your own, run: make demo DATA=folder", flush=True)
            subprocess.run([sys.executable, EXAMPLES / "shapes.py", data := scratch], check=True)
        command = [*FEEDLINE, "serve", data, "--port", "0", "--http-port", "0"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                summary = ""
                for line in server.stdout or ():
                    summary += line
                    if line.startswith("Metrics at"):
                        print(summary, flush=True)
                        return train_and_watch(summary)
                return server.wait()  # It did not start, and has said why.
            finally:
                server.terminate()
                server.communicate()


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
