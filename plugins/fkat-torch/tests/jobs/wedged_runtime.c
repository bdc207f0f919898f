/* Stands in for CUDA's runtime on a device that is wedged: a query blocks until a byte comes on its "handle". */
#include <unistd.h>

static int last_error;

int cudaStreamQuery(long descriptor) {
    char answer;
    read(descriptor, &answer, 1);
    return last_error = answer == 'd' ? 0 : answer == 'n' ? 600 : 700;
}

int cudaEventQuery(long descriptor) { return cudaStreamQuery(descriptor); }

int cudaGetLastError(void) {
    int error = last_error;
    last_error = 0;
    return error;
}
