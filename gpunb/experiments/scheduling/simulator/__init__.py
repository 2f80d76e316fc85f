"""The simulator of the block scheduler, which is this experiment's reference.

`queueing` brings a kernel to the head of the card's queue, `sm` says where its blocks fit, and
`dispatch` places them.
"""
