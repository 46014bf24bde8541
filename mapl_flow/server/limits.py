"""The server's defaults, apart from it so that the command's help needs no extra."""

MAX_BODY = 16 * 2**20
MAX_REQUESTS = 256
GRACE_SECONDS = 120
