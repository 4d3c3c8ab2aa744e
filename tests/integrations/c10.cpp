// Stands in for PyTorch's libc10.so (with -DCORE) or libc10_cuda.so, as far as the out-of-memory error goes.
// With -DOWN_CONSTRUCTOR the error is defined in libc10.so, as from PyTorch 2.13.
#include <cstdint>
#include <exception>
#include <string>

namespace c10 {
struct SourceLocation {
    const char *function, *file;
    uint32_t line;
};

struct Error : std::exception {
    std::string text;
    Error(SourceLocation, std::string);
    const char *what() const noexcept override;
};

struct OutOfMemoryError : Error {
#ifdef OWN_CONSTRUCTOR
    OutOfMemoryError(SourceLocation, std::string);
#else
    using Error::Error;
#endif
};

#ifdef CORE
Error::Error(SourceLocation, std::string message) : text(message) {}
const char *Error::what() const noexcept { return text.c_str(); }
#ifdef OWN_CONSTRUCTOR
OutOfMemoryError::OutOfMemoryError(SourceLocation where, std::string message) : Error(where, message) {}
#endif
#endif
} // namespace c10

#ifndef CORE
// The text of the c10::OutOfMemoryError that `allocate` throws, or null if it throws another or none.
extern "C" const char *out_of_memory_text(void *(*allocate)(size_t, int, void *), size_t size) {
    static std::string text;
    try {
        allocate(size, 0, nullptr);
    } catch (const c10::OutOfMemoryError &error) {
        text = error.what();
        return text.c_str();
    } catch (const std::exception &) {
    }
    return nullptr;
}
#endif
