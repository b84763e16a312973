"""The cache, profiler and policy behind online decisions."""
