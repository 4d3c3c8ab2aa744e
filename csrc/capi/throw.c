#include "throw.h"

#include <dlfcn.h>
#include <stdint.h>
#include <string.h>

#define STRING "NSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEE"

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

/* Only this type becomes torch.OutOfMemoryError, and makes a convolution try again with a smaller workspace. Where it
 * has no constructor of its own, it adds nothing to c10::Error. */
static void throw_as_pytorch(const char *message) {
    static const char c10[] = "libc10.so";
    void (*make_string)(void *, const char *, const void *), (*drop_string)(void *);
    void (*make_error)(void *, source_location, void *);
    void *(*allocate)(size_t), (*throw_object)(void *, void *, void (*)(void *)), *type;
    if (!find(c10, "_Z" STRING "C1EPKcRKS3_", &make_string) || !find(c10, "_Z" STRING "D1Ev", &drop_string) ||
        !(find(c10, "_ZN3c1016OutOfMemoryErrorC1ENS_14SourceLocationE" STRING "E", &make_error) ||
          find(c10, "_ZN3c105ErrorC1ENS_14SourceLocationE" STRING "E", &make_error)) ||
        !find(c10, "_ZTIN3c1016OutOfMemoryErrorE", &type) || !find(c10, "__cxa_allocate_exception", &allocate) ||
        !find(c10, "__cxa_throw", &throw_object))
        return;
    void *text[STRING_WORDS], *error = allocate(ERROR_BYTES);
    make_string(text, message, &(char){0});
    make_error(error, (source_location){"cupool_torch_alloc", __FILE__, __LINE__}, text);
    drop_string(text);
    void (**methods)(void *) = *(void (***)(void *))error; /* std::exception's first virtual method is its destructor */
    throw_object(error, type, methods[0]);
}

void cp_throw(const char *message, bool out_of_memory) {
    if (out_of_memory) throw_as_pytorch(message);
    void (*throw_runtime_error)(const char *);
    if (find("libstdc++.so.6", "_ZSt21__throw_runtime_errorPKc", &throw_runtime_error) ||
        find("libc++.so.1", "_ZNSt3__121__throw_runtime_errorEPKc", &throw_runtime_error))
        throw_runtime_error(message);
}
