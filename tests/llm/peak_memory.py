"""Run a model (source, format or "", prompt), and print the tokens in its cache and the peak bytes in use."""

import re
import resource
import sys
from pathlib import Path

import wootz as wz

source, quantize, prompt = sys.argv[1:]
model = wz.llm.load(source, quantize=quantize or None)
for _ in range(3):  # room that is never used takes no memory, even where the allocator could reuse some
    model.generate(["One, two"] * 8, max_tokens=8000, temperature=0, stop=[",", " "])
stream = model.stream(prompt, max_tokens=32, temperature=0)
"".join(stream)
if sys.platform == "linux":  # where getrusage would also count the parent process
    peak = 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
else:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
print(stream.prompt_tokens + stream.new_tokens, peak)
