"""Is a checkpoint sound, and are two of them the same run? If not, where do they first differ, and why?"""
