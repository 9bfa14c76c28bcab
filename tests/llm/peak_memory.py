"""Run a model (source, format or "", prompt), and print the tokens in its cache and the peak bytes in use."""

import re
import resource
import sys
from pathlib import Path

import wootz as wz

source, quantize, prompt = sys.argv[1:]
stream = wz.llm.load(source, quantize=quantize or None).stream(prompt, max_tokens=32, temperature=0)
"".join(stream)
if sys.platform == "linux":  # where getrusage would also count the parent process
    peak = 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
else:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
print(stream.prompt_tokens + stream.new_tokens, peak)
