"""The stress kernels, the streams that jobs run on, and the tools that inspect the kernels."""
