"""Markdown tables of the runs in a results file."""

from benchmarks.paired_rounds import estimate_time_ratio, format_seconds, format_time_ratio, group_runs

OURS = "lorascope"


def format_tables(runs):
    return f"{format_summary(runs)}\n\n{format_details(runs)}"


def format_summary(runs):
    """Return each job's ratio to its fastest peer of equal quality. It has none if lorascope's quality is lower."""
    lines = ["| Job | CPU seconds | Fastest peer of equal quality | Its time over ours |", "|---|---|---|---|"]
    for job, tools in _group_by_job(runs).items():
        ours = tools[OURS][1:]
        peers = {
            tool: rounds
            for tool, (first, *rounds) in tools.items()
            if tool != OURS and rounds and first["is_equal_quality"]
        }
        peer = min(peers, key=lambda tool: estimate_time_ratio(peers[tool], ours), default="none")
        is_comparable = peers and tools[OURS][0]["is_equal_quality"]
        ratio = format_time_ratio(peers[peer], ours, 2) if is_comparable else "quality not met"
        lines.append(f"| {job} | {format_seconds(ours)} | {peer} | {ratio} |")
    return "\n".join(lines)


def format_details(runs):
    """Return every tool's time and quality. A peer that was dropped has only its first round."""
    lines = ["| Job | Tool | Rounds | Time over ours | Quality |", "|---|---|---|---|---|"]
    for job, tools in _group_by_job(runs).items():
        for index, (tool, (first, *rounds)) in enumerate(tools.items()):
            if "error" in first:
                cells = "0 | | failed"
            else:
                ratio = "" if tool == OURS else format_time_ratio(rounds or [first], tools[OURS], 2)
                quality = first["quality"] + ("" if first["is_equal_quality"] else " (lower)")
                cells = f"{len(rounds) or 1} | {ratio} | {quality}"
            lines.append(f"| {'' if index else job} | {tool} | {cells} |")
    return "\n".join(lines)


def _group_by_job(runs):
    jobs = {}
    for (job, tool), group in group_runs(runs, "job", "tool").items():
        jobs.setdefault(job, {})[tool] = group
    return jobs
