"""Why a block waited: the values of the column `waited_for`, and a sentence for each."""

BLOCK_SLOTS = "block slots"
WARP_SLOTS = "warp slots"
REGISTERS = "registers"
PARTITIONS = "partitions"
SHARED_MEMORY = "shared memory"
GAPS = "contiguous shared memory"
CARVEOUT = "carve-out"
QUEUE = "queue order"
PRIORITY = "priority"
STREAM = "stream order"
CHANNEL = "channel order"
KERNEL_LIMIT = "kernel limit"
LOCAL_POOL = "local memory pool"

# Each follows "waits", and takes the name of the kernel that was waited for.
WORDS = {
    BLOCK_SLOTS: "for a block slot that {} held",
    WARP_SLOTS: "for warp slots that {} held",
    REGISTERS: "for registers that {} held",
    PARTITIONS: "for {} to leave: the SM had enough room in total, but not in each of its quarters",
    SHARED_MEMORY: "for shared memory that {} held",
    GAPS: "for {} to leave: enough shared memory was free, but not in one piece",
    CARVEOUT: "for {} to leave: a busy SM keeps its split into L1 and shared memory",
    QUEUE: "behind {}, which had blocks left: only the head of the queue is dispatched",
    PRIORITY: "behind {}, which has a higher priority",
    STREAM: "for {}, which comes before it in its stream",
    CHANNEL: "behind {}, whose stream shares a hardware channel with its own",
    KERNEL_LIMIT: "for {} to finish: the card takes no more kernels at once",
    LOCAL_POOL: "for {} to finish: the pool of local memory can grow only on an idle card",
}
