"""The last stage of a call: compiling the lowered body, moving its arguments, and launching it."""
