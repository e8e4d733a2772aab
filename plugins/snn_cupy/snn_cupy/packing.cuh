// packing.py defines word_t and the constants.
#define THREAD ((long long)blockIdx.x * THREADS + threadIdx.x)

// A thread writes one byte.
struct alignas(sizeof(word_t) < 2 ? 8 : 16) Eight { word_t word[8]; };

extern "C" __global__ void pack(
    const word_t* words, unsigned char* bits, unsigned char* invalid, long long count
) {
    const long long first = THREAD * 8;
    if (first >= count) return;
    Eight eight;
    if (first + 8 <= count) eight = *(const Eight*)(words + first);
    else for (int j = 0; j < 8; ++j) eight.word[j] = first + j < count ? words[first + j] : 0;
    int byte = 0;
    bool is_wrong = false;
    for (int j = 0; j < 8; ++j) {
        const bool fired = eight.word[j] & MAGNITUDE;
        byte |= fired << j;
        is_wrong |= fired && eight.word[j] != ONE;
    }
    bits[first / 8] = byte;
    if (CHECKED && is_wrong) *invalid = 1;
}

// A thread writes SHARE words, which fill one store, so that a warp's stores leave no gaps.
struct alignas(sizeof(word_t) * SHARE) Share { word_t word[SHARE]; };

extern "C" __global__ void unpack(const unsigned char* bits, word_t* words, long long count) {
    const long long first = THREAD * SHARE;
    if (first >= count) return;
    const int byte = bits[first / 8] >> first % 8;
    Share share;
    for (int j = 0; j < SHARE; ++j) share.word[j] = byte >> j & 1 ? ONE : 0;
    if (first + SHARE <= count) *(Share*)(words + first) = share;
    else for (int j = 0; j < SHARE; ++j) if (first + j < count) words[first + j] = share.word[j];
}
