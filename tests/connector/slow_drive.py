"""For `--worker-extension-cls`: a call that slows a running engine's disk writes."""

import time

from kvtier.tiering._disk.files import DiskStore


class SlowDrive:
    def delay_writes(self, seconds):
        write = DiskStore.write

        def delayed(*args):
            time.sleep(float(seconds))
            write(*args)

        DiskStore.write = delayed
