"""The NVIDIA driver's error numbers, and what they point to."""

# Each has a fatal and a harmless form, and NVML gives only the number.
NVLINK_5_XIDS = range(144, 151)
SURVIVABLE_XIDS = {63, 92, *NVLINK_5_XIDS}
PROGRAM_XIDS = {13, 31, 43, 45, 68, 109}
# The worst first.
HARDWARE_XIDS = {
    79: "it fell off the bus",
    48: "a double-bit memory error",
    95: "an uncontained memory error",
    140: "a memory error that it could not recover from",
    143: "it failed to initialise",
    94: "a contained memory error",
    64: "a failed memory row could not be remapped",
    74: "an NVLink error",
    119: "its firmware timed out",
    120: "a firmware error",
    **dict.fromkeys(NVLINK_5_XIDS, "an NVLink error"),
    63: "a memory row was remapped",
    92: "frequent single-bit memory errors",
}
