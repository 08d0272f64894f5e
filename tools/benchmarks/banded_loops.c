/* The baseline of operators.py: banded float32 matrices applied by plain loops, blocked over cells. */
#include <stddef.h>
#include <stdint.h>

enum { CELL_BLOCK = 4 };

/* source[cell][to] = sum over the band of `to` of values * flux[cell][from]. */
void apply_bands(size_t group_count, const int64_t *first_from, const int64_t *starts, const float *values,
                 size_t cell_count, const float *restrict flux, float *restrict source) {
    size_t cell = 0;
    for (; cell + CELL_BLOCK <= cell_count; cell += CELL_BLOCK)
        for (size_t to = 0; to < group_count; to++) {
            const float *band = values + starts[to], *incoming = flux + cell * group_count + first_from[to];
            float sums[CELL_BLOCK] = {0};
            for (int64_t index = 0; index < starts[to + 1] - starts[to]; index++)
                for (size_t lane = 0; lane < CELL_BLOCK; lane++)
                    sums[lane] += band[index] * incoming[lane * group_count + index];
            for (size_t lane = 0; lane < CELL_BLOCK; lane++)
                source[(cell + lane) * group_count + to] = sums[lane];
        }
    for (; cell < cell_count; cell++)
        for (size_t to = 0; to < group_count; to++) {
            const float *band = values + starts[to], *incoming = flux + cell * group_count + first_from[to];
            float sum = 0;
            for (int64_t index = 0; index < starts[to + 1] - starts[to]; index++)
                sum += band[index] * incoming[index];
            source[cell * group_count + to] = sum;
        }
}

/* The same product for bands stored by incoming group, which are narrower for some matrices. */
void apply_row_bands(size_t group_count, const int64_t *first_to, const int64_t *starts, const float *values,
                     size_t cell_count, const float *restrict flux, float *restrict source) {
    for (size_t first = 0; first < cell_count; first += CELL_BLOCK) {
        size_t end = first + CELL_BLOCK < cell_count ? first + CELL_BLOCK : cell_count;
        for (size_t index = first * group_count; index < end * group_count; index++)
            source[index] = 0;
        for (size_t from = 0; from < group_count; from++)
            for (size_t cell = first; cell < end; cell++) {
                const float *band = values + starts[from], incoming = flux[cell * group_count + from];
                float *outgoing = source + cell * group_count + first_to[from];
                for (int64_t index = 0; index < starts[from + 1] - starts[from]; index++)
                    outgoing[index] += band[index] * incoming;
            }
    }
}
