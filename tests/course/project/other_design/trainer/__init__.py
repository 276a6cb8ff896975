"""A trainer with DP, TP, SP, CP, PP and ZeRO-1, organised as Megatron is."""
