"""From records to shards: one sample, a unit of them, and the loop that hands units to workers."""
