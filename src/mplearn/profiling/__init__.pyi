from .running import profile as profile
