# The quickstart's baseline: the same model and data, with next-token prediction alone.
extends: quickstart
objectives: {nextlat: off, fsp_revlm: off}
