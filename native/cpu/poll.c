// A wait with a limit, for devices whose own waits have none.
#include "greenroom.h"
#include "system.h"

enum { BETWEEN_NS = 2000 };  // other threads need the driver's lock too

int gr_poll(int (*query)(void *), void *handle, int pending, double seconds) {
    int64_t deadline = gr_nanoseconds() + (int64_t)(seconds * 1e9);
    for (;;) {
        int64_t now = gr_nanoseconds();  // first, so that a process that was suspended asks once more
        int status = query(handle);
        if (status != pending || now > deadline) return status;
        for (int64_t next = gr_nanoseconds() + BETWEEN_NS; gr_nanoseconds() < next;) gr_pause();
    }
}
