#include "pool.h"

#include <string.h>

// Nanoseconds.
enum {
    YIELD_EVERY = 25000,      // a spinning thread offers its core to others this often
    LINGER = 3000000,         // how long a thread stays awake for more work: longer than the gap between steps
    NAP_AFTER = 200000000,    // a wait this long is not about latency any more
    LONGEST_LOOK = 50000000,  // more between two looks at the clock means that the process was suspended
};

enum { UPCOMING_BYTES = 16384 };

typedef enum { IDLE, CALLED, WATCHING, ANSWERING } pool_state;

typedef struct {
    _Alignas(GR_APART) _Atomic uint64_t left;  // the items still to claim: first << 32 | one past the last
} share;

typedef struct {
    _Alignas(GR_APART) gr_worker worker;
    gr_pool *pool;
    gr_thread thread;
    uint64_t phase_serial;  // of the phase that `worker.held` belongs to
    uint32_t seen;          // the last `news` that it acted on
    atomic_bool looking;    // at the doorbell
} pool_thread;

typedef struct {
    gr_signal signal;
    atomic_int sleepers;
} bedroom;

// There are `workers` threads. Thread 0 only answers the doorbell: in a call, the caller takes its share.
struct gr_pool {
    const gr_kernels *kernels;
    int workers, started;
    int64_t patience;
    share *shares;
    pool_thread *threads;  // the threads, then the caller
    void *job;
    size_t job_bytes, scratch_bytes;

    // What waiting threads poll.
    _Alignas(GR_APART) _Atomic uint32_t news;  // changes when there is a reason to look for work
    _Atomic pool_state state;
    _Atomic(const gr_doorbell *) doorbell;
    atomic_bool closing;

    // Only a thread that holds an unfinished item may read these: that is what keeps them from changing.
    _Alignas(GR_APART) gr_phase phase;
    uint64_t phase_serial;

    _Alignas(GR_APART) atomic_int unfinished;
    _Alignas(GR_APART) bedroom helpers, stand_in;  // threads from 1 on, and thread 0
    atomic_int running;
    _Alignas(GR_APART) gr_read_ahead read_ahead;
};

// One spell of waiting.
typedef struct {
    int64_t waited, looked_at, yielded_at;
    unsigned turns;
} spell;

// Passes a moment, and returns how long the spell has lasted.
static int64_t linger(spell *wait) {
    gr_pause();
    if (++wait->turns % 16 && wait->waited < NAP_AFTER) return wait->waited;
    int64_t now = gr_nanoseconds(), passed = wait->looked_at ? now - wait->looked_at : 0;
    wait->looked_at = now;
    wait->waited += passed < LONGEST_LOOK ? passed : LONGEST_LOOK;
    if (wait->waited >= NAP_AFTER) {
        gr_nap();
    } else if (wait->waited - wait->yielded_at >= YIELD_EVERY) {
        gr_yield();
        wait->yielded_at = wait->waited;
    }
    return wait->waited;
}

static void wake(bedroom *room) {
    if (atomic_load(&room->sleepers)) gr_signal_raise(&room->signal);
}

const gr_kernels *gr_pool_kernels(const gr_pool *pool) { return pool->kernels; }
int gr_pool_workers(const gr_pool *pool) { return pool->workers; }
gr_read_ahead *gr_pool_read_ahead(gr_pool *pool) { return &pool->read_ahead; }
int64_t gr_pool_read_ahead_bytes(gr_pool *pool) { return atomic_load(&pool->read_ahead.asked); }

int gr_pool_first_item(const gr_pool *pool, int items, int share) {
    return (int)(((int64_t)items * share + pool->workers - 1) / pool->workers);
}

void gr_pool_end(gr_pool *pool) {
    atomic_store(&pool->state, atomic_load(&pool->state) == ANSWERING ? WATCHING : IDLE);
}

static void finish_phase(gr_pool *pool, gr_phase phase) {
    if (phase.then) phase.then(phase.job);
    else gr_pool_end(pool);
}

void gr_pool_start(gr_pool *pool, gr_phase phase) {
    if (!phase.items) {
        finish_phase(pool, phase);
        return;
    }
    for (int i = 0; i < pool->workers; i++) gr_prefetch_to_write(&pool->shares[i]);
    gr_prefetch_to_write(&pool->unfinished);
    pool->phase = phase;
    pool->phase_serial++;
    atomic_store_explicit(&pool->unfinished, phase.items, memory_order_relaxed);
    for (int i = 0; i < pool->workers; i++) {
        uint64_t first = gr_pool_first_item(pool, phase.items, i), end = gr_pool_first_item(pool, phase.items, i + 1);
        // Once the last item is out, the next phase may be dealing already: an empty run must not overwrite that.
        if (first < end) atomic_store_explicit(&pool->shares[i].left, first << 32 | end, memory_order_release);
    }
    atomic_fetch_add(&pool->news, 1);
    wake(&pool->helpers);
}

// The owner takes from the front, others from the back.
static bool claim(share *from, bool own, int *item, int *next) {
    uint64_t left = atomic_load_explicit(&from->left, memory_order_relaxed);
    for (;;) {
        int first = (int)(left >> 32), end = (int)(uint32_t)left;
        if (first == end) return false;
        if (atomic_compare_exchange_weak(&from->left, &left, own ? left + (UINT64_C(1) << 32) : left - 1)) {
            *item = own ? first : end - 1;
            *next = end - first == 1 ? GR_NO_ITEM : own ? first + 1 : end - 2;
            return true;
        }
    }
}

static void prefetch_until_news(const pool_thread *self) {
    for (int at = 0; at < UPCOMING_BYTES && atomic_load(&self->pool->news) == self->seen; at += GR_LINE)
        __builtin_prefetch(self->worker.upcoming + at, 0, 2);
}

// Returns how many items it got.
static int work_off(pool_thread *self, share *from, bool own) {
    gr_pool *pool = self->pool;
    int finished = 0, item, next;
    for (; claim(from, own, &item, &next); finished++) {
        if (self->phase_serial != pool->phase_serial) {
            self->phase_serial = pool->phase_serial;
            gr_inputs_forget(&self->worker.held);
        }
        self->worker.cold = !finished || item != self->worker.next;
        self->worker.next = next;
        pool->phase.run(pool->phase.job, &self->worker, item);
    }
    return finished;
}

// Works until there is nothing left to claim. Returns whether there was anything.
static bool work(pool_thread *self) {
    gr_pool *pool = self->pool;
    bool any = false;
    gr_prefetch_to_write(&pool->shares[self->worker.share]);
    __builtin_prefetch(&pool->phase);
    self->worker.upcoming = NULL;
    for (int i = 0; i < pool->workers; i++) {
        int finished = work_off(self, &pool->shares[(self->worker.share + i) % pool->workers], i == 0);
        any |= finished > 0;
        // Counted before looking at the other shares, each of which is a cache miss.
        if (finished && atomic_fetch_sub(&pool->unfinished, finished) == finished) {
            finish_phase(pool, pool->phase);
            return true;
        }
        if (atomic_load(&pool->news) != self->seen) return any;  // the next phase: its own share comes first
    }
    if (self->worker.upcoming) prefetch_until_news(self);
    return any;
}

static bool rung(const gr_doorbell *doorbell) { return atomic_load(doorbell->bell) != atomic_load(doorbell->done); }

static bool change_state(gr_pool *pool, pool_state from, pool_state to) {
    return atomic_compare_exchange_strong(&pool->state, &from, to);
}

static void look_at_doorbell(pool_thread *self) {
    gr_pool *pool = self->pool;
    atomic_store(&self->looking, true);
    bool mine = atomic_load(&pool->state) == WATCHING && rung(atomic_load(&pool->doorbell)) &&
                change_state(pool, WATCHING, ANSWERING);
    atomic_store_explicit(&self->looking, false, memory_order_release);
    if (!mine) return;
    // Another thread may have answered since the first look.
    const gr_doorbell *doorbell = atomic_load(&pool->doorbell);
    if (rung(doorbell)) doorbell->answer(doorbell->job);
    else gr_pool_end(pool);
}

static bool on_duty(pool_state state) { return state == WATCHING || state == ANSWERING; }

static bool has_reason_to_wake(void *argument) {
    pool_thread *self = argument;
    gr_pool *pool = self->pool;
    return atomic_load(&pool->closing) || on_duty(atomic_load(&pool->state)) ||
           (self->worker.share && atomic_load(&pool->news) != self->seen);
}

static void sleep_until_needed(pool_thread *self) {
    bedroom *room = self->worker.share ? &self->pool->helpers : &self->pool->stand_in;
    atomic_fetch_add(&room->sleepers, 1);
    gr_signal_await(&room->signal, has_reason_to_wake, self);
    atomic_fetch_sub(&room->sleepers, 1);
}

static void serve(void *argument) {
    pool_thread *self = argument;
    gr_pool *pool = self->pool;
    spell idle = {.waited = LINGER};
    while (!atomic_load(&pool->closing)) {
        uint32_t news = atomic_load(&pool->news);
        pool_state state = atomic_load(&pool->state);
        if (news != self->seen && (self->worker.share || on_duty(state))) {
            self->seen = news;
            work(self);
            idle = (spell){0};
            continue;
        }
        if (state == WATCHING) look_at_doorbell(self);
        if (linger(&idle) >= LINGER && !on_duty(state)) {
            sleep_until_needed(self);
            idle = (spell){0};
        }
    }
    atomic_fetch_sub(&pool->running, 1);
}

static bool grow(void **memory, size_t bytes) {
    void *larger = gr_allocate(bytes);
    if (!larger) return false;
    gr_release(*memory);
    *memory = larger;
    return true;
}

gr_status gr_pool_reserve(gr_pool *pool, size_t scratch_bytes, size_t job_bytes, void **job) {
    if (atomic_load(&pool->state) != IDLE) return GR_BUSY;
    if (scratch_bytes > pool->scratch_bytes) {
        scratch_bytes += scratch_bytes / 2;  // attention asks for a little more at every token
        for (int i = 0; i <= pool->workers; i++)
            if (!grow(&pool->threads[i].worker.scratch, scratch_bytes)) return GR_NO_MEMORY;
        pool->scratch_bytes = scratch_bytes;
    }
    if (job_bytes > pool->job_bytes) {
        if (!grow(&pool->job, job_bytes)) return GR_NO_MEMORY;
        pool->job_bytes = job_bytes;
    }
    if (job) *job = pool->job;
    return GR_OK;
}

gr_status gr_pool_run(gr_pool *pool, gr_phase first) {
    pool_thread *self = &pool->threads[pool->workers];
    spell wait = {0};
    atomic_store(&pool->state, CALLED);
    gr_pool_start(pool, first);
    while (atomic_load(&pool->state) == CALLED) {
        uint32_t news = atomic_load(&pool->news);
        if (news != self->seen) {
            self->seen = news;
            if (work(self)) wait = (spell){0};
        } else if (linger(&wait) > pool->patience) {
            return GR_STALLED;
        }
    }
    return GR_OK;
}

gr_status gr_pool_each(gr_pool *pool, gr_phase phase, size_t job_bytes, size_t scratch_bytes) {
    void *copy;
    gr_status status = gr_pool_reserve(pool, scratch_bytes, job_bytes, &copy);
    if (status != GR_OK) return status;
    if (phase.items == 1) {  // not worth telling anyone
        gr_worker *worker = &pool->threads[pool->workers].worker;
        worker->next = GR_NO_ITEM, worker->cold = true;
        phase.run(phase.job, worker, 0);
        return GR_OK;
    }
    phase.job = memcpy(copy, phase.job, job_bytes);
    return gr_pool_run(pool, phase);
}

gr_status gr_pool_watch(gr_pool *pool, const gr_doorbell *doorbell) {
    pool_state state = atomic_load(&pool->state);
    if (state != IDLE) return on_duty(state) && atomic_load(&pool->doorbell) == doorbell ? GR_OK : GR_BUSY;
    atomic_store(&pool->doorbell, doorbell);
    atomic_store(&pool->state, WATCHING);
    atomic_fetch_add(&pool->news, 1);
    wake(&pool->stand_in);
    wake(&pool->helpers);
    return GR_OK;
}

gr_status gr_pool_rest(gr_pool *pool, const gr_doorbell *doorbell) {
    if (atomic_load(&pool->doorbell) != doorbell || !on_duty(atomic_load(&pool->state))) return GR_OK;
    // A request that nobody has picked up is answered too, or it would be taken for the next step's.
    for (spell wait = {0}; rung(doorbell) || !change_state(pool, WATCHING, IDLE);)
        if (linger(&wait) > pool->patience) return GR_STALLED;
    return GR_OK;
}

gr_status gr_pool_forget(gr_pool *pool, const gr_doorbell *doorbell) {
    gr_status status = gr_pool_rest(pool, doorbell);
    spell wait = {0};
    for (int i = 0; i < pool->workers && status == GR_OK; i++)
        while (atomic_load(&pool->threads[i].looking) && status == GR_OK)
            if (linger(&wait) > pool->patience) status = GR_STALLED;
    return status;
}

static void *allocate_cleared(size_t bytes) {
    void *memory = gr_allocate(bytes);
    return memory ? memset(memory, 0, bytes) : NULL;
}

gr_pool *gr_pool_open(int workers, int isa, double patience_seconds) {
    if (workers < 1 || isa & ~gr_supported_isas()) return NULL;
    gr_pool *pool = allocate_cleared(sizeof *pool);
    if (!pool) return NULL;
    pool->kernels = gr_kernels_for(isa);
    pool->workers = workers;
    pool->read_ahead.paging_count = gr_paging_count();
    pool->patience = (int64_t)(patience_seconds * 1e9);
    pool->shares = allocate_cleared(workers * sizeof(share));
    pool->threads = allocate_cleared((workers + 1) * sizeof(pool_thread));
    gr_signal_init(&pool->helpers.signal);
    gr_signal_init(&pool->stand_in.signal);
    if (pool->shares && pool->threads) {
        for (int i = 0; i <= workers; i++) {
            pool->threads[i].pool = pool;
            pool->threads[i].worker.share = i % workers;
        }
        for (pool_thread *next = pool->threads; pool->started < workers; next++, pool->started++)
            if (!gr_thread_start(&next->thread, serve, next)) break;
        atomic_store(&pool->running, pool->started);
    }
    if (pool->started == workers) return pool;
    gr_pool_close(pool);
    return NULL;
}

gr_status gr_pool_close(gr_pool *pool) {
    atomic_store(&pool->closing, true);
    wake(&pool->stand_in);
    wake(&pool->helpers);
    for (spell wait = {0}; atomic_load(&pool->running);)
        if (linger(&wait) > pool->patience) return GR_STALLED;  // the memory stays with the thread that is stuck
    for (int i = 0; i < pool->started; i++) gr_thread_join(&pool->threads[i].thread);
    for (int i = 0; pool->threads && i <= pool->workers; i++) gr_release(pool->threads[i].worker.scratch);
    gr_signal_destroy(&pool->helpers.signal);
    gr_signal_destroy(&pool->stand_in.signal);
    gr_release(pool->job);
    gr_release(pool->threads);
    gr_release(pool->shares);
    gr_release(pool);
    return GR_OK;
}
