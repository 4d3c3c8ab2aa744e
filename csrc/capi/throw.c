#include "throw.h"

#include <dlfcn.h>
#include <stdint.h>
#include <string.h>

#define NEW_STRING "NSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEE"
#define ERROR_CONSTRUCTOR "_ZN3c105ErrorC1ENS_14SourceLocationE"
#define OUT_OF_MEMORY_CONSTRUCTOR "_ZN3c1016OutOfMemoryErrorC1ENS_14SourceLocationE"

/* The mangled names of what makes PyTorch's error from a message. */
typedef struct {
    const char *make_error, *make_string, *drop_string;
} error_recipe;

static const error_recipe recipes[] = {
    /* From PyTorch 2.13 */
    {OUT_OF_MEMORY_CONSTRUCTOR NEW_STRING "E", "_Z" NEW_STRING "C1EPKcRKS3_", "_Z" NEW_STRING "D1Ev"},
    /* Before that, the type adds nothing to c10::Error and exports no constructor. */
    {ERROR_CONSTRUCTOR NEW_STRING "E", "_Z" NEW_STRING "C1EPKcRKS3_", "_Z" NEW_STRING "D1Ev"},
    /* Up to 2.6, the wheels use the older of libstdc++'s two std::string types. */
    {ERROR_CONSTRUCTOR "Ss", "_ZNSsC1EPKcRKSaIcE", "_ZNSsD1Ev"},
};

/* Both objects are opaque here, and get several times the room that they need. */
enum { STRING_WORDS = 16, ERROR_BYTES = 2048 };

typedef struct {
    const char *function, *file;
    uint32_t line;
} source_location;

/* Looks in a library that is loaded already, and in those it depends on. A mangled name spells out the parameters, so
 * a function that has changed is not found. */
static bool find(const char *library, const char *symbol, void *result) {
    void *handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD), *address = handle ? dlsym(handle, symbol) : NULL;
    if (handle) dlclose(handle);
    memcpy(result, &address, sizeof address);
    return address != NULL;
}

/* Only c10::OutOfMemoryError becomes torch.OutOfMemoryError, and makes a convolution try again with a smaller
 * workspace. Returns if this PyTorch has not got all that the recipe needs. */
static void throw_as_pytorch(const error_recipe *recipe, const char *message) {
    static const char c10[] = "libc10_cuda.so"; /* up to 2.12 it has the type; the rest is in libc10.so, below it */
    void (*make_string)(void *, const char *, const void *), (*drop_string)(void *);
    void (*make_error)(void *, source_location, void *);
    void *(*allocate)(size_t), (*throw_object)(void *, void *, void (*)(void *)), *type;
    if (!find(c10, recipe->make_error, &make_error)) return;
    if (!find(c10, recipe->make_string, &make_string) || !find(c10, recipe->drop_string, &drop_string)) return;
    if (!find(c10, "_ZTIN3c1016OutOfMemoryErrorE", &type)) return;
    if (!find(c10, "__cxa_allocate_exception", &allocate) || !find(c10, "__cxa_throw", &throw_object)) return;
    void *text[STRING_WORDS], *error = allocate(ERROR_BYTES);
    make_string(text, message, &(char){0});
    make_error(error, (source_location){"cupool_torch_alloc", __FILE__, __LINE__}, text);
    drop_string(text);
    void (**methods)(void *) = *(void (***)(void *))error; /* std::exception's first virtual method is its destructor */
    throw_object(error, type, methods[0]);
}

void cp_throw(const char *message, bool out_of_memory) {
    for (size_t i = 0; out_of_memory && i < sizeof recipes / sizeof *recipes; i++)
        throw_as_pytorch(&recipes[i], message);
    void (*throw_runtime_error)(const char *);
    if (find("libstdc++.so.6", "_ZSt21__throw_runtime_errorPKc", &throw_runtime_error) ||
        find("libc++.so.1", "_ZNSt3__121__throw_runtime_errorEPKc", &throw_runtime_error))
        throw_runtime_error(message);
}
