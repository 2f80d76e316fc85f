"""What the card in hand can do at best, measured rather than read from a data sheet."""

from gpunb.cuda.probes import Reader
from gpunb.device import Device, resolve_device
from gpunb.errors import DeviceError
from gpunb.timing.measurement import Measurement
from gpunb.timing.measuring import measure

_BUFFER_BYTES = 2**32


def read_bandwidth(*, device: str | Device = "gpu") -> Measurement:
    """Time a kernel that only reads, over 4 GiB or a quarter of the free memory."""
    card = resolve_device(device)
    if not card.is_gpu:
        raise DeviceError(f'read_bandwidth needs a GPU, not {card}. Pass device="gpu".')
    with card.use():
        reader = Reader(min(_BUFFER_BYTES, card.xp.cuda.runtime.memGetInfo()[0] // 4))
        return measure(reader, device=card, bytes_moved=reader.words.nbytes)
