/* k of a bare slab of one material, by S4 diamond differences with P1 scattering.
 *
 * Usage: slab IMAGE WIDTH CELL_COUNT TEMPERATURE NAME DENSITY [NAME DENSITY ...]
 * This file is also valid C++.
 */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "xsarchive.h"

enum { ANGLE_COUNT = 4, MAX_ITERATIONS = 100000 };
static const double COSINES[ANGLE_COUNT] = {-0.8611363115940526, -0.3399810435848563, 0.3399810435848563,
                                            0.8611363115940526};
static const double WEIGHTS[ANGLE_COUNT] = {0.1739274225687269, 0.3260725774312731, 0.3260725774312731,
                                            0.1739274225687269};

static void check_status(int status) {
    if (status != XSA_OK) {
        fprintf(stderr, "%s\n", xsa_get_last_error());
        exit(status);
    }
}

static double *allocate_values(size_t count) { return (double *)calloc(count, sizeof(double)); }

static double sum_values(const double *values, size_t count) {
    double sum = 0;
    for (size_t index = 0; index < count; index++) sum += values[index];
    return sum;
}

int main(int argument_count, char **arguments) {
    if (argument_count < 7) return XSA_INPUT_ERROR;
    size_t cell_count = (size_t)atoi(arguments[3]);
    double cell_width = atof(arguments[2]) / cell_count;
    int entry_count = (argument_count - 5) / 2, group_count;
    const char **names = (const char **)calloc(entry_count, sizeof(char *));
    double *densities = allocate_values(entry_count);
    for (int entry = 0; entry < entry_count; entry++) {
        names[entry] = arguments[5 + 2 * entry];
        densities[entry] = atof(arguments[6 + 2 * entry]);
    }

    xsa_archive *archive;
    xsa_material *material;
    check_status(xsa_open_archive(arguments[1], &archive));
    check_status(xsa_get_group_count(archive, &group_count));
    check_status(xsa_create_material(archive, entry_count, names, densities, atof(arguments[4]), &material));

    size_t size = cell_count * group_count;
    double *total = allocate_values(group_count), *flux = allocate_values(size), *current = allocate_values(size);
    double *isotropic = allocate_values(size), *linear = allocate_values(size), *fission = allocate_values(size);
    check_status(xsa_get_total_xs(material, total));
    for (size_t index = 0; index < size; index++) flux[index] = 1;
    check_status(xsa_compute_fission_source(material, cell_count, flux, fission));

    double k = 1, change = 1;
    for (int iteration = 0; iteration < MAX_ITERATIONS && change > 1e-11; iteration++) {
        check_status(xsa_compute_scatter_source(material, 0, cell_count, flux, isotropic));
        check_status(xsa_compute_scatter_source(material, 1, cell_count, current, linear));
        for (size_t index = 0; index < size; index++) flux[index] = current[index] = 0;
        for (int group = 0; group < group_count; group++)
            for (int angle = 0; angle < ANGLE_COUNT; angle++) {
                double cosine = COSINES[angle], streaming = 2 * fabs(cosine) / cell_width, inflow = 0;
                for (size_t step = 0; step < cell_count; step++) {
                    size_t index = (cosine > 0 ? step : cell_count - 1 - step) * group_count + group;
                    double source = isotropic[index] + fission[index] / k + 3 * cosine * linear[index];
                    double average = (source + streaming * inflow) / (total[group] + streaming);
                    inflow = 2 * average - inflow;
                    flux[index] += WEIGHTS[angle] * average;
                    current[index] += WEIGHTS[angle] * cosine * average;
                }
            }
        double previous_production = sum_values(fission, size);
        check_status(xsa_compute_fission_source(material, cell_count, flux, fission));
        double ratio = sum_values(fission, size) / previous_production;
        k *= ratio;
        change = fabs(ratio - 1) + 0.9 * change; /* a single small step is not convergence */
    }
    xsa_free_material(material);
    xsa_close_archive(archive);
    if (!(change <= 1e-11)) return XSA_RESULT_ERROR;
    printf("%.9f\n", k);
    return 0;
}
