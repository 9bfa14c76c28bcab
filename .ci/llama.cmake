# CMake reads this within the build of llama-cpp-python, which turns on the library that llama.cpp's own programs share.
# That library is 60 of the build's 150 files, and the Python package never loads it.
set(LLAMA_BUILD_COMMON OFF)
