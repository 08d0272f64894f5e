/* Each MPI rank creates and applies materials, and reports its memory. native_memory.py runs it.
 *
 * Usage: native_memory IMAGE COPY_COUNT [TEMPERATURE ENTRY_COUNT [NAME DENSITY]...]...
 */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "xsarchive.h"

enum { CELL_COUNT = 1000, MAX_ENTRY_COUNT = 100, MAX_MATERIAL_COUNT = 10 };

static void check_status(int status) {
    if (status == XSA_OK) return;
    fprintf(stderr, "%s\n", xsa_get_last_error());
    MPI_Abort(MPI_COMM_WORLD, status);
}

/* The sum of a field of /proc/self/smaps, over the mappings whose line contains `name`. */
static long read_kibibytes(const char *name, const char *field) {
    FILE *file = fopen("/proc/self/smaps", "r");
    char line[8192];
    long sum = 0;
    int is_selected = 0;
    while (fgets(line, sizeof line, file))
        if (strchr("0123456789abcdef", line[0])) is_selected = strstr(line, name) != NULL;
        else if (is_selected && !strncmp(line, field, strlen(field))) sum += atol(line + strlen(field));
    fclose(file);
    return sum;
}

int main(int argument_count, char **arguments) {
    int rank, group_count, order, material_count = 0, copy_count = atoi(arguments[2]);
    xsa_archive *archive;
    xsa_material *materials[MAX_MATERIAL_COUNT];
    MPI_Init(&argument_count, &arguments);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Barrier(MPI_COMM_WORLD);
    long initial = read_kibibytes("", "Anonymous:");
    check_status(xsa_open_archive(arguments[1], &archive));
    check_status(xsa_get_group_count(archive, &group_count));
    for (int position = 3; position < argument_count; material_count++) {
        const char *names[MAX_ENTRY_COUNT];
        double densities[MAX_ENTRY_COUNT], temperature = atof(arguments[position++]);
        int entry_count = atoi(arguments[position++]);
        for (int entry = 0; entry < entry_count; entry++) {
            names[entry] = arguments[position++];
            densities[entry] = atof(arguments[position++]);
        }
        for (int copy = 0; copy < copy_count; copy++) /* all are held, and the last is applied */
            check_status(xsa_create_material(archive, entry_count, names, densities, temperature,
                                             &materials[material_count]));
    }
    long created = read_kibibytes("", "Anonymous:");
    size_t value_count = (size_t)CELL_COUNT * group_count;
    float *flux = malloc(2 * value_count * sizeof(float)), *source = flux + value_count;
    for (size_t index = 0; index < 2 * value_count; index++) flux[index] = 1;
    long array_size = read_kibibytes("", "Anonymous:") - created; /* the caller's, not the library's */
    for (int material = 0; material < material_count; material++) {
        check_status(xsa_get_legendre_order(materials[material], &order));
        for (int moment = 0; moment <= order; moment++)
            check_status(xsa_compute_scatter_source_f32(materials[material], moment, CELL_COUNT, flux, source));
        check_status(xsa_compute_fission_source_f32(materials[material], CELL_COUNT, flux, source));
    }
    MPI_Barrier(MPI_COMM_WORLD);
    printf("  rank %d: image resident %.2f MB, proportional share %.2f MB; private %.1f kB a material, "
           "%.2f MB in all after use\n",
           rank, 1024e-6 * read_kibibytes("archive.dji", "Rss:"), 1024e-6 * read_kibibytes("archive.dji", "Pss:"),
           1024e-3 * (created - initial) / (material_count * copy_count),
           1024e-6 * (read_kibibytes("", "Anonymous:") - initial - array_size));
    MPI_Barrier(MPI_COMM_WORLD);
    return MPI_Finalize();
}
