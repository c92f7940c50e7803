"""Read real log files with `lightning-hacks diagnose --json`, compare with the values they hold, and time it.

    python benchmarks/logs.py FOLDER        the files that FOLDER/SOURCES.csv lists
    python benchmarks/logs.py --million     a generated log of a million rows in each format

Each real file is read twice: with no hints, which must give a verdict, and with its columns named, which must find
the best validation value listed in SOURCES.csv. Times are those of the whole command, start-up included.
"""

import argparse
import csv
import json
import math
import os
import statistics
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

COMMAND = [str(Path(sys.executable).with_name("lightning-hacks")), "diagnose", "--json"]
USUAL_SECONDS, MILLION_SECONDS = 1, 5
ROWS = 1_000_000


def diagnose(path, *options):
    """The report, and the CPU seconds that it took. Unlike wall time, those hold on a busy machine."""
    before = os.times()
    result = subprocess.run([*COMMAND, str(path), *options], capture_output=True, text=True, timeout=60)
    after = os.times()
    if result.returncode not in (0, 1) or not result.stdout:
        raise ValueError(f"exit {result.returncode}: {result.stderr.strip()[-200:]}")
    seconds = after.children_user + after.children_system - before.children_user - before.children_system
    return json.loads(result.stdout), seconds


def check(path, row):
    report, seconds = diagnose(path)
    if int(row["rows"]) >= 50 and all(check["status"] == "skipped" for check in report["checks"]):
        raise ValueError("nothing was checked")
    if "nan" in path.stem and "non-finite" not in {finding["code"] for finding in report["findings"]}:
        raise ValueError("the NaN loss went unreported")
    if row["val_column"]:
        hints = ["--loss", row["train_loss_column"], "--monitor", row["val_column"], "--mode", row["val_mode"]]
        best = diagnose(path, *hints)[0]["best"]["value"]
        if not math.isclose(best, float(row["best_val"]), rel_tol=1e-5):
            raise ValueError(f"best value {best}, expected {row['best_val']}")
    return seconds


def score_real(folder):
    with open(folder / "SOURCES.csv", newline="") as listing:
        rows = list(csv.DictReader(listing))
    times = []
    for row in rows:
        try:
            times.append(check(folder / row["file"], row))
        except (ValueError, KeyError, TypeError) as error:
            print(f"{row['file']}: {error!r}")
    print(f"read {len(times)}/{len(rows)} real log files correctly")
    if times:
        print(f"CPU seconds a file: median {statistics.median(times):.2f}, slowest {max(times):.2f}")
    return len(times) == len(rows) and max(times) < USUAL_SECONDS


def records():
    """A falling, noisy loss with its rate on every step, and a validation loss on every thousandth row."""
    steps = np.arange(ROWS)
    level = 0.3 + 2 * (1 + steps / 2000) ** -0.4
    losses = (level * np.random.default_rng(0).lognormal(0, 0.05, ROWS)).astype(np.float32).tolist()
    for step, loss in enumerate(losses):
        if step % 1000 == 999:
            yield {"epoch": step // 1000, "step": step, "val_loss": float(level[step]) + 0.1}
        else:
            yield {"epoch": step // 1000, "step": step, "lr": 1e-3 * (1 - step / ROWS), "loss": loss}


def write_csv(path):
    with open(path, "w", newline="") as file:
        writer = csv.DictWriter(file, ["epoch", "step", "lr", "loss", "val_loss"])
        writer.writeheader()
        writer.writerows(records())


def write_wide_csv(path):
    """Fourteen full columns, as many as Ultralytics writes."""
    steps = np.arange(ROWS)
    loss = np.fromiter((record.get("loss", record.get("val_loss")) for record in records()), float)
    cells = np.column_stack([steps, loss, 1e3 / (1 + steps / 2000) - steps / ROWS, np.tile(loss, (11, 1)).T])
    header = ",".join(["step", "loss", "val_loss", *(f"score_{index}" for index in range(11))])
    np.savetxt(path, cells, fmt=["%d"] + ["%.7g"] * 13, delimiter=",", header=header, comments="")


def write_json_lines(path):
    with open(path, "w") as file:
        file.writelines(f"{json.dumps(record)}\n" for record in records())


def write_trainer_state(path):
    path.write_text(json.dumps({"log_history": list(records()), "max_steps": ROWS}, indent=2))


def write_events(path):
    """One scalar a record, as `SummaryWriter` writes. Checksums are left zero: in Python they take minutes."""
    from tensorboard.compat.proto.event_pb2 import Event

    with open(path, "wb") as file:
        for record in records():
            tag = "loss" if "loss" in record else "val_loss"
            event = Event(wall_time=1.7e9 + record["step"], step=record["step"])
            event.summary.value.add(tag=tag, simple_value=record[tag])
            data = event.SerializeToString()
            file.write(struct.pack("<QI", len(data), 0) + data + bytes(4))


WRITERS = {
    "metrics.csv": write_csv,
    "results.csv": write_wide_csv,
    "log.jsonl": write_json_lines,
    "trainer_state.json": write_trainer_state,
    "events.out.tfevents.1": write_events,
}


def time_million():
    met = True
    for name, write in WRITERS.items():
        with tempfile.TemporaryDirectory() as folder:
            write(path := Path(folder) / name)
            report, seconds = diagnose(path)
            print(f"{name:24}{path.stat().st_size / 1e6:5.0f} MB {seconds:6.2f} CPU seconds")
        whole = report["source"]["points"] >= ROWS - ROWS // 1000 and report["best"]["step"] == ROWS - 1
        if not whole:
            print(f"{name}: misread as {report['source']}")
        met &= whole and seconds < MILLION_SECONDS
    return met


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--million", action="store_true")
    args = parser.parse_args()
    if not args.folder and not args.million:
        parser.error("give a folder, --million, or both")
    return all([not args.folder or score_real(args.folder), not args.million or time_million()])


if __name__ == "__main__":
    sys.exit(not main())
