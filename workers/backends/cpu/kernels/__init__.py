"""The compiled inner loops.

Every sum here has one order, whatever else is in the batch and however the work is shared among threads.
That is what makes a token's logits bit-identical in any batch, chunking or cache state, so no kernel may
use fast-math or split a sum by a size that depends on the batch.
"""
