! k of a bare slab of one material, by S4 diamond differences with P1 scattering. Groups are solved in
! Gauss-Seidel order, each from its own scattering source.
!
! Usage: slab IMAGE WIDTH CELL_COUNT TEMPERATURE NAME DENSITY [NAME DENSITY ...]
program slab
    use, intrinsic :: iso_fortran_env, only: error_unit
    use xsarchive
    implicit none
    integer, parameter :: dp = c_double, max_iterations = 100000
    real(dp), parameter :: cosines(4) = [-0.8611363115940526_dp, -0.3399810435848563_dp, &
                                         0.3399810435848563_dp, 0.8611363115940526_dp]
    real(dp), parameter :: weights(4) = [0.1739274225687269_dp, 0.3260725774312731_dp, &
                                         0.3260725774312731_dp, 0.1739274225687269_dp]
    type(c_ptr) :: archive, material
    character(4096) :: image_path
    character(64), allocatable :: names(:)
    real(dp), allocatable :: densities(:), total(:), flux(:, :), current(:, :), fission(:, :)
    real(dp), allocatable :: isotropic(:), linear(:)
    real(dp) :: cell_width, k, change, ratio, previous_production
    integer(c_size_t) :: cell_count
    integer :: entry_count, group_count, item, iteration, group

    call get_command_argument(1, image_path)
    cell_count = nint(read_number(3))
    cell_width = read_number(2) / real(cell_count, dp)
    entry_count = (command_argument_count() - 4) / 2
    allocate (names(entry_count), densities(entry_count))
    do item = 1, entry_count
        call get_command_argument(3 + 2 * item, names(item))
        densities(item) = read_number(4 + 2 * item)
    end do

    call check_status(xsa_open_archive(image_path, archive))
    call check_status(xsa_get_group_count(archive, group_count))
    call check_status(xsa_create_material_with_options(archive, entry_count, names, densities, read_number(4), &
                                                       xsa_options(has_legendre_order=1, legendre_order=1), material))
    allocate (total(group_count), isotropic(cell_count), linear(cell_count))
    allocate (flux(group_count, cell_count), current(group_count, cell_count), fission(group_count, cell_count))
    call check_status(xsa_get_total_xs(material, total))
    flux = 1
    current = 0
    call check_status(xsa_compute_fission_source(material, cell_count, flux, fission))

    k = 1
    change = 1
    do iteration = 1, max_iterations
        do group = 1, group_count
            call check_status(xsa_compute_source(material, XSA_SCATTER, 0, 0, group - 1, group, cell_count, flux, isotropic))
            call check_status(xsa_compute_source(material, XSA_SCATTER, 1, 0, group - 1, group, cell_count, current, linear))
            call sweep_group(total(group), isotropic + fission(group, :) / k, flux(group, :), current(group, :))
        end do
        previous_production = sum(fission)
        call check_status(xsa_compute_fission_source(material, cell_count, flux, fission))
        ratio = sum(fission) / previous_production
        k = k * ratio
        change = abs(ratio - 1) + 0.9_dp * change ! a single small step is not convergence
        if (change <= 1e-11_dp) exit
    end do
    call xsa_free_material(material)
    call xsa_close_archive(archive)
    if (iteration > max_iterations) stop XSA_RESULT_ERROR
    print "(f11.9)", k

contains

    function read_number(position) result(number)
        integer, intent(in) :: position
        real(dp) :: number
        character(64) :: text
        call get_command_argument(position, text)
        read (text, *) number
    end function

    subroutine check_status(status)
        integer(c_int), intent(in) :: status
        if (status == XSA_OK) return
        write (error_unit, "(a)") xsa_get_last_error()
        stop XSA_INPUT_ERROR
    end subroutine

    subroutine sweep_group(total_xs, source, group_flux, group_current)
        real(dp), intent(in) :: total_xs, source(:)
        real(dp), intent(out) :: group_flux(:), group_current(:)
        real(dp) :: streaming, inflow, average
        integer :: angle, step, cell
        group_flux = 0
        group_current = 0
        do angle = 1, size(cosines)
            streaming = 2 * abs(cosines(angle)) / cell_width
            inflow = 0
            do step = 1, size(source)
                cell = merge(step, size(source) + 1 - step, cosines(angle) > 0)
                average = (source(cell) + 3 * cosines(angle) * linear(cell) + streaming * inflow) / (total_xs + streaming)
                inflow = 2 * average - inflow
                group_flux(cell) = group_flux(cell) + weights(angle) * average
                group_current(cell) = group_current(cell) + weights(angle) * cosines(angle) * average
            end do
        end do
    end subroutine
end program
