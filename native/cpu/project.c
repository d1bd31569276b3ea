// Dense matrices times activations.
#include "chunks.h"
#include "pool.h"

typedef struct {
    gr_projection projection;
    gr_chunks chunks;
} matrix;

// An item is one chunk of one matrix, for one block of GR_MAX_INPUTS rows of x.
typedef struct {
    const gr_kernels *kernels;
    gr_source x;
    int rows, chunks;
    int heads;  // if not 0, each matrix has rows of x to itself
    matrix matrices[];
} projecting;

static const matrix *locate(const projecting *job, int item, int *chunk) {
    const matrix *found = job->matrices;
    for (*chunk = item % job->chunks; *chunk >= found->chunks.count; found++) *chunk -= found->chunks.count;
    return found;
}

static const uint8_t *weights_of(const projecting *job, int item) {
    int chunk;
    const matrix *found = locate(job, item, &chunk);
    return gr_chunk_at(&found->chunks, found->projection.weights, chunk);
}

static void project_chunk(void *argument, gr_worker *worker, int item) {
    const projecting *job = argument;
    int chunk, first = item / job->chunks * GR_MAX_INPUTS, rows[GR_MAX_INPUTS];
    const matrix *found = locate(job, item, &chunk);
    const gr_type_kernel *kernel = &job->kernels->types[found->projection.type];
    gr_product product;
    product.weights = gr_chunk_at(&found->chunks, found->projection.weights, chunk);
    product.ahead = worker->next == GR_NO_ITEM ? product.weights : weights_of(job, worker->next);
    product.rows = gr_chunk_rows(&found->chunks, chunk);
    product.count = gr_min(GR_MAX_INPUTS, job->rows - first);
    if (worker->cold) gr_chunk_fetch(&found->chunks, product.weights);
    float *out = found->projection.out + chunk * found->chunks.chunk_rows;
    for (int i = 0; i < product.count; i++) {
        rows[i] = job->heads ? (first + i) * job->heads + (int)(found - job->matrices) : first + i;
        product.out[i] = out + (size_t)rows[i] * found->chunks.rows;
    }
    gr_inputs_take(&worker->held, worker->scratch, job->kernels, kernel->form, &job->x, rows, &product);
    gr_chunk_claim_outputs(&product);
    gr_chunk_walk_pages(&found->chunks, &product);
    kernel->multiply(&product);
    gr_product_scale(found->projection.scale, &product);
    gr_chunk_add_bias(&found->chunks, found->projection.bias, chunk, &product);
}

static gr_status project(gr_pool *pool, const gr_projection *projections, int count, const float *x, int rows,
                         int columns, int heads) {
    void *memory;
    size_t bytes = sizeof(projecting) + count * sizeof(matrix);
    gr_status status = gr_pool_reserve(pool, gr_inputs_offset(GR_FORMS, columns), bytes, &memory);
    if (status != GR_OK) return status;
    projecting *job = memory;
    *job = (projecting){.kernels = gr_pool_kernels(pool), .x = {.values = x, .columns = columns}, .rows = rows};
    job->heads = heads;
    size_t each = 0;
    for (int i = 0; i < count; i++)
        each += projections[i].rows * gr_row_bytes(projections[i].type, columns) / gr_pool_workers(pool);
    for (int i = 0; i < count; i++) {
        const gr_projection *one = &projections[i];
        job->matrices[i] = (matrix){*one, gr_chunks_of(one->type, one->rows, columns, each)};
        job->chunks += job->matrices[i].chunks.count;
    }
    return gr_pool_run(pool, (gr_phase){job, gr_parts(rows, GR_MAX_INPUTS) * job->chunks, project_chunk, NULL});
}

gr_status gr_project(gr_pool *pool, const gr_projection *projections, int count, const float *x, int rows,
                     int columns) {
    return project(pool, projections, count, x, rows, columns, 0);
}

gr_status gr_project_heads(gr_pool *pool, const gr_projection *projections, int count, const float *x, int rows,
                           int columns) {
    return project(pool, projections, count, x, rows, columns, count);
}
