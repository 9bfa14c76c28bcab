"""A WGSL file per family of shaders, and beside it the planners that turn a call into their dispatches."""
