#pragma once

#include <cstdint>

namespace sprat {

/// How a thread rounds, and whether it flushes denormals: the controls of MXCSR, or FPCR. A task
/// must run in its caller's mode, or its bits would depend on the thread that took it.
class FloatMode {
 public:
  static FloatMode current() { return FloatMode(read() & kControls); }

  /// Calls `body()` in this mode, and then restores the thread's own.
  template <class Body>
  void apply_to(const Body& body) const {
    const Bits own = read();
    if ((own & kControls) == controls_) return body();
    const Restorer restorer{own};
    write((own & ~kControls) | controls_);
    body();
  }

 private:
#if defined(__x86_64__)
  using Bits = uint32_t;
  static constexpr Bits kControls = ~Bits{0x3f};  // The others record exceptions.
  static Bits read() { return __builtin_ia32_stmxcsr(); }
  static void write(Bits bits) { __builtin_ia32_ldmxcsr(bits); }
#elif defined(__aarch64__)
  using Bits = uint64_t;
  static constexpr Bits kControls = ~Bits{0};
  static Bits read() {
    Bits bits = 0;
    asm volatile("mrs %0, fpcr" : "=r"(bits));
    return bits;
  }
  static void write(Bits bits) { asm volatile("msr fpcr, %0" : : "r"(bits) : "memory"); }
#else
  using Bits = uint32_t;
  static constexpr Bits kControls = 0;
  static Bits read() { return 0; }
  static void write(Bits /*bits*/) {}
#endif

  struct Restorer {
    Bits bits;
    ~Restorer() { write(bits); }
  };

  explicit FloatMode(Bits controls) : controls_(controls) {}

  Bits controls_;
};

}  // namespace sprat
