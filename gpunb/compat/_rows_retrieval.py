_RETRIEVAL = "gpunb.experiments.retrieval"
_REALTIME = f"{_RETRIEVAL}.realtime"

ROWS: dict[str, dict[str, str]] = {
    f"{_RETRIEVAL}.benchmark": {f"{_RETRIEVAL}.study": "Benchmark sizes_that_fit"},
    f"{_RETRIEVAL}.charts": {f"{_RETRIEVAL}.present": "latency_chart stage_chart"},
    f"{_RETRIEVAL}.hits": {_RETRIEVAL: "Hits Ranking"},
    f"{_RETRIEVAL}.published": {f"{_RETRIEVAL}.study": "mars_validation"},
    f"{_RETRIEVAL}.reading": {
        f"{_RETRIEVAL}.present": "beside_mars latency_table mars_footnote reading"
    },
    f"{_REALTIME}.charts": {
        f"{_REALTIME}.present": "graph_chart size_chart speed_chart tail_chart timeline "
        "varies_graph varies_waiting waiting_chart"
    },
    f"{_REALTIME}.reading": {f"{_REALTIME}.present": "reading"},
    f"{_REALTIME}.tables": {
        f"{_REALTIME}.present": "footprint_table growth_table quality_table speed_table "
        "timing_table verdict_table",
        f"{_REALTIME}.study": "ours_are_exact",
    },
}
