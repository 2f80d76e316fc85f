"""A test's answer on one card, beside the simulator's and the four older cards'."""

from dataclasses import dataclass

import pandas as pd

from gpunb.display import counted, markdown_text, quantity
from gpunb.experiments.scheduling.gpus import BY_GPC, Gpu
from gpunb.experiments.scheduling.model.needs import needs_of
from gpunb.experiments.scheduling.scenario import read_scenario
from gpunb.experiments.scheduling.study.questions import QUESTIONS
from gpunb.experiments.scheduling.study.stored import Case

AGREES, EXPLAINED, UNEXPLAINED = "agrees", "differs, explained", "differs, unexplained"


@dataclass(frozen=True)
class Answer:
    measured: str
    simulated: str
    verdict: str  # against the older cards
    remarks: list[str]

    def _repr_markdown_(self) -> str:
        return f"**{markdown_text(self.measured)}.** {markdown_text(' '.join(self.remarks))}"


def answer(number: int, case: Case) -> Answer:
    question = QUESTIONS[number]
    measured, simulated = (question.read(blocks, case.gpu) for blocks in case.tables)
    if measured == question.published:
        verdict, remark = AGREES, "That agrees with the older cards."
    else:
        cause = _cause(number, case) if simulated == measured else ""
        verdict = EXPLAINED if cause else UNEXPLAINED
        remark = f"The older cards' answer was “{question.published}”. "
        remark += cause or "Nothing that was learned of this card explains the difference."
    remarks = [remark, *_host_note(number, case.measured), case.agreement()]
    if simulated != measured:
        remarks.append(f"Its answer was “{simulated}”.")
    return Answer(measured, simulated, verdict, remarks)


def answers(cases: dict[str, Case]) -> pd.DataFrame:
    found = {n: answer(n, cases[str(n)]) for n in QUESTIONS if str(n) in cases}
    rows = [
        (n, QUESTIONS[n].text, each.measured, each.simulated == each.measured, each.verdict)
        for n, each in found.items()
    ]
    return pd.DataFrame(rows, columns=["test", "question", "answer", "predicted", "older_cards"])


def _cause(number: int, case: Case) -> str:
    """The trait of the card that makes the simulator differ from the older cards too."""
    gpu: Gpu = case.gpu
    if number == 6:
        return f"This card's queue holds {counted(gpu.most_kernels, 'kernel')}."
    if number == 7 and gpu.numbering == BY_GPC:
        return (
            f"This card serves its {counted(sum(map(len, gpu.lone)), 'lone SM')} first, in "
            f"{counted(len(gpu.lone), 'group')} that take turns to lead, and then numbers the "
            f"blocks GPC by GPC, over {len(gpu.gpcs)} of them."
        )
    if number == 7:
        return f"This card breaks ties in the order {', '.join(map(str, gpu.order[:8]))}, …."
    if number == 9:
        return f"Its SMs hold {gpu.warps_per_sm} warps, as does the RTX 2080 Ti, which hid it too."
    if number == 13:
        first, second = (needs_of(kernel, gpu) for kernel in read_scenario(case.kernels, gpu))
        if second.least <= first.chosen:
            return "On this card, as on the RTX 2080 Ti, one carve-out suits both kernels."
        if not gpu.carveout_per_tpc:
            return "On this card each SM has a carve-out of its own, not one for each TPC."
    return ""


def _host_note(number: int, measured: pd.DataFrame) -> list[str]:
    if number != 11:
        return []
    return [
        f"The host's call to launch K1 returned after {quantity(measured['launched'].max(), 's')}."
    ]
