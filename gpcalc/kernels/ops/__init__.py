"""Each hot operation described once, for one channel, as expression graphs that know no loops and no device."""
