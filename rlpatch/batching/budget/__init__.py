"""`autotune`: set each token budget by measured memory, so that the fullest rank stays under a share of its device."""
