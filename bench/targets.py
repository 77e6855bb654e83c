"""Compares the CSV files of linear.py and moe.py with a table of target times.

The table has the columns layer (linear or moe), scheme, shape, tokens, best_us and target_us. The
best peer of a row is the faster of the table's and of those that were timed beside sprat.
"""

import argparse
import csv
import math
import statistics
from collections import defaultdict
from pathlib import Path

#: A row loses if it takes this much longer than its best peer.
LOSING = 1.05


def rows_in(path: Path) -> dict[tuple[str, str, str], dict[str, str]]:
    rows = csv.DictReader(path.read_text().splitlines())
    return {(row["scheme"], row["shape"], row["tokens"]): row for row in rows}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", type=Path)
    parser.add_argument("results", type=Path, nargs="+")
    options = parser.parse_args()
    results = {key: row for path in options.results for key, row in rows_in(path).items()}

    ratios: dict[tuple[str, str], list[float]] = defaultdict(list)
    targets, losses = rows_in(options.targets), []
    for key, target in targets.items():
        if key not in results:
            continue
        ours, live = float(results[key]["sprat_us"]), float(results[key]["peer_us"])
        ratios[target["layer"], target["scheme"]].append(ours / float(target["target_us"]))
        best = min(float(target["best_us"]), math.inf if math.isnan(live) else live)
        if ours > LOSING * best:
            losses.append((ours / best, f"{' '.join(key)}: {ours:.1f} us against {best:.1f}"))

    print(f"{len(targets.keys() & results.keys())} of {len(targets)} rows, as time / target")
    print(f"{'':<24}{'geometric mean':>15}{'worst':>7}")
    for (layer, scheme), own in sorted(ratios.items()):
        print(f"{layer:<8}{scheme:<16}{statistics.geometric_mean(own):>15.2f}{max(own):>7.2f}")
    print(f"{len(losses)} rows lose to a peer")
    for ratio, line in sorted(losses, reverse=True):
        print(f"  {ratio:.2f}x  {line}")


if __name__ == "__main__":
    main()
