import argparse
import faulthandler
import itertools
import os
import sys
import traceback
from collections import Counter

from tests.fuzzing.run import check_case

parser = argparse.ArgumentParser(description="Fuzz schedules until schedule_count schedules have passed.")
parser.add_argument("schedule_count", type=int)
parser.add_argument("--first-seed", type=int, default=0)
parser.add_argument("--target", choices=["host", "davinci"], default="host")
parser.add_argument("--auto", action="store_true", help="check automatic schedules instead of random schedules")
arguments = parser.parse_args()

os.environ.update(TEXPR_CACHE_BYTES="0", TEXPR_VERIFY_IR="1")
faulthandler.enable()
attempted_counts, accepted_counts, outcome_counts = Counter(), Counter(), Counter()
for seed in itertools.count(arguments.first_seed):
    if outcome_counts["passed"] >= arguments.schedule_count or outcome_counts["failed"] >= 20:
        break
    print(f"seed {seed}", end="\r", file=sys.stderr, flush=True)
    faulthandler.dump_traceback_later(120, exit=True)
    try:
        is_accepted = check_case(seed, attempted_counts, accepted_counts, arguments.target == "davinci", arguments.auto)
        outcome_counts["passed" if is_accepted else "rejected"] += 1
    except Exception:
        outcome_counts["failed"] += 1
        print(f"FAILED seed {seed}\n{traceback.format_exc()}", flush=True)
for primitive, attempted_count in sorted(attempted_counts.items()):
    print(
        f"{primitive:16}{accepted_counts[primitive]:7} of {attempted_count:6} accepted"
        f"  {accepted_counts[primitive] / attempted_count:4.0%}"
    )
print(dict(outcome_counts))
sys.exit(outcome_counts["failed"] > 0)
