/* The C interface of xsarchive: multigroup cross sections and sources from a memory-mapped image.
 *
 * Arrays are [cell][group], fastest group first, and indices count from 0. Macroscopic cross sections are in
 * 1/cm. A function that returns int gives XSA_OK, or a status whose cause xsa_get_last_error returns.
 *
 * Any number of threads may use the same archive or material at once, except that a handle must not be in
 * use while it is updated, freed or closed. The library starts no threads, and never prints or exits.
 */
#ifndef XSARCHIVE_H
#define XSARCHIVE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum {
    XSA_OK = 0,
    XSA_INPUT_ERROR = 2,  /* an invalid argument, a damaged image, an unsupported processor, or no memory */
    XSA_RESULT_ERROR = 3, /* a result that must not be used */
    XSA_SCATTER = 0,      /* the values of `matrix` */
    XSA_FISSION = 1,
    XSA_NO_TEMPERATURE = 0 /* valid if no entry of the material is stored at several temperatures */
};

typedef struct xsa_archive xsa_archive;
typedef struct xsa_material xsa_material;

/* All fields zero are the defaults: every stored moment, and the self-shielding of an infinite mixture. */
typedef struct xsa_options {
    int has_legendre_order;
    int legendre_order;            /* the highest moment to keep, if has_legendre_order is not 0 */
    int allow_untrusted;           /* not 0: skip the check of a neural archive's sources */
    double escape_xs;              /* 1/cm */
    const double *group_escape_xs; /* [group], in place of escape_xs; or NULL */
    const double *sigma_zeros;     /* [entry][group] in barns, or NULL. A row of -1 is computed */
} xsa_options;

/* The message of the calling thread's last failed call. It is valid until that thread's next call. */
const char *xsa_get_last_error(void);

/* Map and check an image. Its materials remain valid after xsa_close_archive, which accepts NULL. */
int xsa_open_archive(const char *image_path, xsa_archive **archive);
void xsa_close_archive(xsa_archive *archive);

int xsa_get_group_count(const xsa_archive *archive, int *group_count);
/* edges[group_count + 1] in eV, descending. An error if the source library has none. */
int xsa_get_group_edges(const xsa_archive *archive, double *edges);
int xsa_get_entry_count(const xsa_archive *archive, int *entry_count);
/* The name is UTF-8, and belongs to the archive. */
int xsa_get_entry_name(const xsa_archive *archive, int entry_index, const char **entry_name);
/* Limit the memory of the archive's premixed materials (default 32 MB). It does not release any. */
int xsa_set_cache_budget(xsa_archive *archive, size_t byte_count);

/* Densities are in atoms/(b cm), or multipliers for macroscopic entries. The temperature is in K. */
int xsa_create_material(const xsa_archive *archive, int entry_count, const char *const *entry_names,
                        const double *densities, double temperature, xsa_material **material);
int xsa_create_material_with_options(const xsa_archive *archive, int entry_count,
                                     const char *const *entry_names, const double *densities,
                                     double temperature, const xsa_options *options, xsa_material **material);
/* Replace the composition and the temperature. NULL keeps the options. An error changes nothing. */
int xsa_update_material(xsa_material *material, int entry_count, const char *const *entry_names,
                        const double *densities, double temperature, const xsa_options *options);
/* The same for entries that are tabulated over further axes, with a coordinate for each axis name. The state
 * is complete: an update keeps no earlier coordinate. `options` may be NULL. */
int xsa_create_material_at_state(const xsa_archive *archive, int entry_count, const char *const *entry_names,
                                 const double *densities, double temperature, int axis_count,
                                 const char *const *axis_names, const double *coordinates,
                                 const xsa_options *options, xsa_material **material);
int xsa_update_material_at_state(xsa_material *material, int entry_count, const char *const *entry_names,
                                 const double *densities, double temperature, int axis_count,
                                 const char *const *axis_names, const double *coordinates,
                                 const xsa_options *options);
void xsa_free_material(xsa_material *material);

int xsa_get_legendre_order(const xsa_material *material, int *legendre_order);
int xsa_get_total_xs(const xsa_material *material, double *total_xs);
/* "total", "scatter" and "nu_fission" (the row sums of P0 and of fission), or a stored reaction such as
 * "absorption", "capture", "fission" or "kappa_fission". An error if an entry lacks it. */
int xsa_compute_reaction_xs(const xsa_material *material, const char *reaction, double *xs);
/* The same for one entry of the material, at its temperature and shielding, and per unit density. */
int xsa_compute_entry_xs(const xsa_material *material, const char *entry_name, const char *reaction,
                         double *xs);
/* sigma_zero[group] in barns, of an entry of the material that has a self-shielding table. */
int xsa_get_sigma_zero(const xsa_material *material, const char *entry_name, double *sigma_zero);

/* source[cell][to] = sum over `from` of flux[cell][from] M[from][to]. Scattering includes self-scattering and
 * not the factor 2l + 1. Fission is prompt plus delayed, and not divided by k. `source` is overwritten. It
 * may equal `flux`, but must not overlap it otherwise.
 *
 * A neural source that fails its check gives XSA_RESULT_ERROR. It is still written, so that an iteration can
 * continue, but the sources of the converged flux must give XSA_OK. */
int xsa_compute_scatter_source(const xsa_material *material, int moment, size_t cell_count,
                               const double *flux, double *source);
int xsa_compute_scatter_source_f32(const xsa_material *material, int moment, size_t cell_count,
                                   const float *flux, float *source);
int xsa_compute_fission_source(const xsa_material *material, size_t cell_count, const double *flux,
                               double *source);
int xsa_compute_fission_source_f32(const xsa_material *material, size_t cell_count, const float *flux,
                                   float *source);
/* The groups first_group to end_group - 1 of a source, as source[cell][end_group - first_group]. `moment` is
 * 0 for XSA_FISSION. If is_transposed is not 0, M is transposed, as in an adjoint solver. */
int xsa_compute_source(const xsa_material *material, int matrix, int moment, int is_transposed,
                       int first_group, int end_group, size_t cell_count, const double *flux, double *source);
int xsa_compute_source_f32(const xsa_material *material, int matrix, int moment, int is_transposed,
                           int first_group, int end_group, size_t cell_count, const float *flux,
                           float *source);

/* diagonal[group] = M[group][group] of a scattering moment, without a network's contribution. */
int xsa_compute_self_scatter_xs(const xsa_material *material, int moment, double *diagonal);
/* M as bands: M[first_from[to] + i][to] = values[starts[to] + i], up to starts[to + 1]. first_from has
 * group_count elements, and starts one more. If `values` is NULL, only those two are written, and
 * starts[group_count] is the value_count that a second call needs. */
int xsa_compute_bands(const xsa_material *material, int matrix, int moment, int64_t *first_from,
                      int64_t *starts, size_t value_count, double *values);

#ifdef __cplusplus
}
#endif

#endif
