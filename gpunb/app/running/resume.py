"""Which cases of a plan have finished already, with the same parameters, inputs and code."""

from gpunb.app.running.case import Case, Place
from gpunb.app.running.digests import Digests, digests_of
from gpunb.app.running.folder import ResultFolder
from gpunb.app.running.needs import travels
from gpunb.app.running.sites import Site

FINISHED = "finished"


def standings(cases: list[Case], folder: ResultFolder, site: Site) -> list[str]:
    """For each case: FINISHED, what has changed since it finished, or nothing."""
    folder.recall(cases)
    known: dict[object, Digests] = {}

    def changes(case: Case, then: Digests) -> list[str]:
        place = Place.here(case, folder.path)
        now = known.setdefault((case.variant, place), {})
        unknown = then.keys() - now.keys()
        now |= digests_of(filter(travels, unknown), case.variant, place)
        if fixed := [need for need in unknown if not travels(need)]:
            now |= site.digests(fixed, case.variant, place)
        return sorted({need.partition(":")[2] for need in then if now[need] != then[need]})

    found = []
    for case in cases:
        earlier = folder.finished.get(case.key(), [])
        changed = [changes(case, then) for then in earlier]
        if [] in changed:
            del earlier[changed.index([])]  # A plan may list one case twice.
            found.append(FINISHED)
        else:
            found.append(f"{', '.join(changed[-1][:3])} changed" if changed else "")
    return found
