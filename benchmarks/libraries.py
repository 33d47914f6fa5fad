"""Sound components in the styles of libraries. Each should pass, or get its conventions.

python -m benchmarks.libraries [--only REGEX]
"""

import argparse
import re
from collections import Counter

from scratchnet import InputError
from scratchnet_conformance import Mismatch
from tests.libraries.calls import CALLS


def verdict_of(name):
    try:
        report = CALLS[name]()
    except Mismatch as mismatch:
        report = mismatch.report
    except InputError as error:
        print(name, "was refused:", error, flush=True)
        return "refused"
    print(name, report.accept if report.verdict in ("pass", "convention") else report, flush=True)
    return report.verdict


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="")
    only = parser.parse_args().only
    print(dict(Counter(verdict_of(name) for name in CALLS if re.search(only, name))))


if __name__ == "__main__":
    main()
