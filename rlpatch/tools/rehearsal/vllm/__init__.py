"""Run vLLM's official wheel on the CPU, for `rehearse --engine vllm`.

The server, scheduler, caches, samplers, models and weight loading are vLLM's, and each trainer drives them with its own
code. Only attention, the memory behind sleep, and the sharing of a buffer between processes are replaced.
"""
