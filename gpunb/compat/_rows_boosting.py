_BOOSTING = "gpunb.experiments.boosting"

ROWS: dict[str, dict[str, str]] = {
    f"{_BOOSTING}.study.charts": {f"{_BOOSTING}.present": "learning_chart loss_time_charts"},
    f"{_BOOSTING}.study.checks": {
        f"{_BOOSTING}.study": "constant_loss loss_is_confirmed matches_reference"
    },
    f"{_BOOSTING}.study.choice": {f"{_BOOSTING}.study": "choose"},
    f"{_BOOSTING}.study.reading": {f"{_BOOSTING}.present": "reading"},
    f"{_BOOSTING}.study.tables": {f"{_BOOSTING}.present": "against_peers fold_table"},
}
