#include "experts.h"

// Item i of a phase is chunk i % chunks of pass i / chunks.
static const uint8_t *gate_of(const gr_expert_job *job, int item) {
    return gr_chunk_at(&job->gate, job->passes[item / job->gate.count].gate, item % job->gate.count);
}

static const uint8_t *down_of(const gr_expert_job *job, int item) {
    return gr_chunk_at(&job->down, job->passes[item / job->down.count].down, item % job->down.count);
}

// What a thread reads after a chunk of up. After its last, that is its share of down, which it also goes on fetching
// while it waits for the others.
static const uint8_t *after_up(const gr_expert_job *job, gr_worker *worker) {
    if (worker->next != GR_NO_ITEM) return gate_of(job, worker->next);
    int items = job->pass_count * job->down.count, first = gr_pool_first_item(job->pool, items, worker->share);
    worker->upcoming = down_of(job, gr_min(first + 1, items - 1));
    return down_of(job, gr_min(first, items - 1));
}

static void activate_chunk(void *argument, gr_worker *worker, int item) {
    const gr_expert_job *job = argument;
    const gr_pass *pass = &job->passes[item / job->gate.count];
    int chunk = item % job->gate.count, rows[GR_MAX_INPUTS];
    float *activated[GR_MAX_INPUTS], up[GR_MAX_INPUTS][GR_MAX_CHUNK_ROWS];
    gr_product product;
    product.weights = gr_chunk_at(&job->gate, pass->gate, chunk);
    product.ahead = gr_chunk_at(&job->up, pass->up, chunk);
    product.rows = gr_chunk_rows(&job->gate, chunk);
    product.count = pass->count;
    if (worker->cold) gr_chunk_fetch(&job->gate, product.weights);
    for (int i = 0; i < pass->count; i++) {
        rows[i] = job->pairs[pass->first + i] / job->used;
        activated[i] = job->activated + (size_t)(pass->first + i) * job->gate.rows + chunk * job->gate.chunk_rows;
        product.out[i] = activated[i];
    }
    gr_inputs_take(&worker->held, worker->scratch, job->kernels, job->gate_kernel->form, &job->x, rows, &product);
    gr_chunk_claim_outputs(&product);
    gr_chunk_walk_pages(&job->gate, &product);
    job->gate_kernel->multiply(&product);
    gr_product_scale(pass->scales, &product);
    gr_chunk_add_bias(&job->gate, pass->gate_bias, chunk, &product);

    product.weights = product.ahead;
    product.ahead = after_up(job, worker);
    for (int i = 0; i < pass->count; i++) product.out[i] = up[i];
    gr_inputs_take(&worker->held, worker->scratch, job->kernels, job->up_kernel->form, &job->x, rows, &product);
    gr_chunk_walk_pages(&job->up, &product);
    job->up_kernel->multiply(&product);
    gr_product_scale(pass->scales ? pass->scales + 1 : NULL, &product);
    gr_chunk_add_bias(&job->up, pass->up_bias, chunk, &product);
    for (int i = 0; i < pass->count; i++) job->kernels->gate(activated[i], up[i], product.rows, job->gating);
}

static void down_chunk(void *argument, gr_worker *worker, int item) {
    const gr_expert_job *job = argument;
    const gr_pass *pass = &job->passes[item / job->down.count];
    int chunk = item % job->down.count, rows[GR_MAX_INPUTS];
    gr_product product;
    product.weights = gr_chunk_at(&job->down, pass->down, chunk);
    product.ahead = worker->next == GR_NO_ITEM ? product.weights : down_of(job, worker->next);
    product.rows = gr_chunk_rows(&job->down, chunk);
    product.count = pass->count;
    if (worker->cold) gr_chunk_fetch(&job->down, product.weights);
    for (int i = 0; i < pass->count; i++) {
        rows[i] = pass->first + i;
        product.out[i] = job->out + (size_t)job->pairs[rows[i]] * job->down.rows + chunk * job->down.chunk_rows;
    }
    gr_inputs_take(&worker->held, worker->scratch, job->kernels, job->down_kernel->form, &job->inner, rows, &product);
    gr_chunk_claim_outputs(&product);
    gr_chunk_walk_pages(&job->down, &product);
    job->down_kernel->multiply(&product);
    gr_product_scale(pass->scales ? pass->scales + 2 : NULL, &product);
    gr_chunk_add_bias(&job->down, pass->down_bias, chunk, &product);
}

static void plan_wave(gr_expert_job *job);

static void finish(void *argument) {
    gr_expert_job *job = argument;
    gr_pool *pool = job->pool;
    if (job->file_bytes)
        gr_read_ahead_note(gr_pool_read_ahead(pool), job->file_bytes, gr_nanoseconds() - job->began,
                           gr_pool_workers(pool));
    if (job->status == GR_OK && job->has_pending) plan_wave(job), gr_pool_start(pool, gr_expert_job_phase(job));
    else if (job->then) job->then(job);
    else gr_pool_end(pool);
}

static void start_down(void *argument) {
    gr_expert_job *job = argument;
    gr_pool_start(job->pool, (gr_phase){job, job->pass_count * job->down.count, down_chunk, finish});
}

gr_phase gr_expert_job_phase(gr_expert_job *job) {
    return (gr_phase){job, job->pass_count * job->gate.count, activate_chunk, start_down};
}

size_t gr_expert_scratch_bytes(const gr_experts *experts) {
    return gr_inputs_offset(GR_FORMS, gr_max(experts->hidden, experts->width));
}

size_t gr_expert_array_bytes(int pairs, int width) {
    return pairs * (width * sizeof(float) + sizeof(gr_pass) + 2 * sizeof(int));
}

void gr_expert_job_place(gr_expert_job *job, void *arrays, int pairs, int width) {
    job->activated = arrays;
    job->passes = (gr_pass *)(job->activated + (size_t)pairs * width);
    job->pairs = (int *)(job->passes + pairs);
    job->pending = job->pairs + pairs;
}

static int64_t slot_of(const gr_experts *experts, int expert) { return experts->slots ? experts->slots[expert] : 0; }

// `whole` is the address of a copy that is laid out as a slot, or 0.
static const uint8_t *matrix_of(const gr_experts *experts, int expert, int64_t whole, int matrix) {
    int64_t address = whole ? whole + experts->slot_offsets[matrix] : experts->host_copies[expert * 3 + matrix];
    return (const uint8_t *)(intptr_t)address;
}

static const float *bias_of(const gr_experts *experts, int expert, int matrix) {
    size_t rows = matrix == 2 ? experts->hidden : experts->width;
    return experts->biases[matrix] ? experts->biases[matrix] + expert * rows : NULL;
}

static size_t matrix_bytes(const gr_experts *experts, int matrix) {
    return gr_row_bytes(experts->types[matrix], (int64_t)experts->hidden * experts->width);
}

static void cut_into_chunks(gr_expert_job *job, const gr_experts *experts) {
    size_t bytes = matrix_bytes(experts, 0) + matrix_bytes(experts, 1) + matrix_bytes(experts, 2);
    size_t each = job->pass_count * bytes / gr_pool_workers(job->pool);
    job->gate = gr_chunks_of(experts->types[0], experts->width, experts->hidden, each);
    job->up = gr_chunks_sized(experts->types[1], experts->width, experts->hidden, job->gate.chunk_rows);
    job->down = gr_chunks_of(experts->types[2], experts->hidden, experts->width, each);
}

static void expect_from_file(gr_expert_job *job, const gr_experts *experts, const gr_pass *pass) {
    size_t gate = matrix_bytes(experts, 0), up = matrix_bytes(experts, 1), down = matrix_bytes(experts, 2);
    gr_read_ahead *read_ahead = gr_pool_read_ahead(job->pool);
    if (!job->file_bytes) job->began = gr_nanoseconds();
    job->file_bytes += gate + up + down;
    if (!read_ahead->credit) return;
    gr_will_need(pass->gate, gate);
    gr_will_need(pass->up, up);
    gr_will_need(pass->down, down);
    read_ahead->asked += gate + up + down;
}

// Gives the expert of this pair its passes, unless it has yet to arrive.
static bool plan_expert(gr_expert_job *job, int first, int *planned) {
    const gr_experts *experts = job->experts;
    int expert = job->pending[first];
    bool is_missed = experts->misses && !slot_of(experts, expert) &&
                     gr_misses_include(experts->misses, experts->layer, expert);
    int64_t whole = is_missed ? gr_misses_find(experts->misses, experts->layer, expert) : slot_of(experts, expert);
    if (is_missed && !whole) return false;
    gr_pass *pass = NULL;
    for (int pair = first; pair < job->pair_count; pair++) {
        if (job->pending[pair] != expert) continue;
        if (!pass || pass->count == GR_MAX_INPUTS) {
            pass = &job->passes[job->pass_count++];
            *pass = (gr_pass){matrix_of(experts, expert, whole, 0), matrix_of(experts, expert, whole, 1),
                              matrix_of(experts, expert, whole, 2), bias_of(experts, expert, 0),
                              bias_of(experts, expert, 1), bias_of(experts, expert, 2),
                              experts->scales ? experts->scales + 3 * expert : NULL, *planned, 0};
        }
        pass->count++;
        job->pairs[(*planned)++] = pair;
        job->pending[pair] = -1;
    }
    int64_t gate = (intptr_t)pass->gate;
    if (gate >= experts->file_start && gate < experts->file_end) expect_from_file(job, experts, pass);
    return true;
}

// Takes the pending experts that are in memory, so that they are computed while the disk reads the others.
static void plan_wave(gr_expert_job *job) {
    gr_misses *misses = job->experts->misses;
    job->pass_count = job->file_bytes = 0;
    for (int planned = 0; job->status == GR_OK;) {
        if (misses) gr_misses_request(misses, job->experts->layer, job->pending, job->pair_count);
        job->has_pending = false;
        for (int pair = 0; pair < job->pair_count; pair++)
            if (job->pending[pair] >= 0 && !plan_expert(job, pair, &planned)) job->has_pending = true;
        if (job->pass_count || !job->has_pending) break;
        int64_t began = gr_nanoseconds();
        job->status = gr_misses_await(misses);
        job->waited_ns += gr_nanoseconds() - began;
    }
    cut_into_chunks(job, job->experts);
}

void gr_expert_job_plan(gr_expert_job *job, const gr_experts *experts, const int32_t *chosen, int pairs) {
    job->experts = experts;
    job->kernels = gr_pool_kernels(job->pool);
    job->gate_kernel = &job->kernels->types[experts->types[0]];
    job->up_kernel = &job->kernels->types[experts->types[1]];
    job->down_kernel = &job->kernels->types[experts->types[2]];
    job->inner = (gr_source){.values = job->activated, .columns = experts->width};
    job->gating = experts->gating;
    job->pair_count = pairs, job->status = GR_OK, job->waited_ns = 0;
    for (int pair = 0; pair < pairs; pair++)
        if ((job->pending[pair] = chosen[pair]) >= experts->count) job->status = GR_BAD_REQUEST;
    plan_wave(job);
}

gr_status gr_run_experts(gr_pool *pool, const gr_experts *experts, const float *x, int rows, const int32_t *chosen,
                         int used, float *out) {
    void *memory;
    int pairs = rows * used;
    size_t head = gr_round_up(sizeof(gr_expert_job), GR_APART), arrays = gr_expert_array_bytes(pairs, experts->width);
    gr_status status = gr_pool_reserve(pool, gr_expert_scratch_bytes(experts), head + arrays, &memory);
    if (status != GR_OK) return status;
    gr_expert_job *job = memory;
    *job = (gr_expert_job){.pool = pool, .x = {.values = x, .columns = experts->hidden}, .out = out, .used = used};
    gr_expert_job_place(job, (char *)memory + head, pairs, experts->width);
    gr_expert_job_plan(job, experts, chosen, pairs);
    status = gr_pool_run(pool, gr_expert_job_phase(job));
    return status == GR_OK ? job->status : status;
}
