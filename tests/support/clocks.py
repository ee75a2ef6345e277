"""Time as tests control it. No outcome may depend on how fast the machine is."""

HUNG_SECONDS = 240  # a wait that lasts this long has hung. No passing test comes near it
