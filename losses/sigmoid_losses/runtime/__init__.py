"""Framework-independent execution of a call: validation, planning and the two passes."""
