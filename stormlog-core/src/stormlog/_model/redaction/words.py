"""The words that are known to be no secret. As texts they take a tenth of the memory of sets."""

# The field's own terms. Joined, they make names such as `layer1.0.conv1` and `train/loss`. Words
# such as "key" and "token" are left out, since they make passwords too.
_TERMS = """
acc accuracy action activation active actor adafactor adagrad adam adamw adapter all allocated
allocator amp attention attn audio auto aux avg axes axis backbone backward baseline batch bert best
bf bfloat bias block bn bool box buffer byte cache cell channel checkpoint ckpt class classifier cls
complex config conv cosine count cpu critic cross csv cuda cudnn data dataset ddp debug decay decode
decoder deepspeed dense depth dev device dim discriminator down downsample dropout dtype dynamic
eager ema embed embedding encode encoder entropy epoch error eval evaluate evaluation example false
fast fc feature ffn final finetune first fit float fold forward fp frame free fsdp full gate gelu
gemma generate generator global gloo gpt gpu grad gradient graph half head hidden history host id
idx image imagenet img inactive index inductor inf inference info input int item iter jax jpg json
jsonl keras kernel kv label large last latent launch launcher layer learning left len length linear
llama lm ln load loader local log logit lora loss lr map mask max mean medium memory meta metric min
mixed mlp mnist mode model module momentum mpi mps name nan nccl net new no node noise none norm npy
npz null num numpy obs off old on opt optim optimizer out output padding param parameter parquet
patch peak pixel pkl png policy pool pos position pred predict prediction prefill prepare preprocess
pretrain prob proj pt pth py python qkv qwen rank rate raw relu replay reserved residual resnet
result resume reward right rmsprop rollout run running safetensors sample save scale scheduler score
self seq sequence serve sgd shape shard size slow small spawn split src stage state static stats std
step sum summary target task tensor tensorflow test text tf time tiny top torch total tpu train
trainer training transformer true txt type uint unet up update used val valid validate validation
value var video vision vit warmup weight width worker xla xpu yes
""".replace("\n", " ")

# What the error messages of Python, its operating systems and the frameworks are made of.
_PROSE = """
a abort about above abruptly absolute abstract accelerator accept access according account across
active actual add additional address adjust after again ago ahead alert algorithm alias aligned
alloc allocate allocating allocation allocator allow allreduce almost along already also always
ambiguous amd amount an and annotation another answer any anymore api appear append applied apply
approximately archive are arg argument around arr array as assert assertion assign assignment async
asynchronous at attempt attr attribute authenticate authentication automatic automatically avail
available avoid awaited away b back backend bad barrier base be became because become been before
begin behavior being below better between binary bins bit blob body bold boolean boom both bottom
bound branch break broadcast broken budget bug build built built-in bus busy but by bytes c caching
call callable callback caller calloc can can't cannot capacity capacty capture case cast caught
cause ceiling cgroup change char character check child children choose chunk cleanup client close
cluster code codec collect collective collector column combination command common communicator
compare comparison compatible compilation compile compiler component compressed compression
computation compute concatenate concatenation concrete cond condition configuration configured
conflicting conflicts connect connection consider consistent constant constraint construct
constructor consumed consumption contain container content context contiguous continuation control
conversion convert convertible convolution coordination copy core coroutine correct corresponding
corrupt could couldn't crash create creating credentials ctx cublas cuda-capable cufft curand
current cusolver custom d database dataloader datetime dead deadline deadlock deallocated debugging
decimal decomposition decorator decrease decreasing default define delete delimiter denied
deprecated derived descriptor deserialize desired destination detail detected determine device
device-side dict dictionary did didn't died differ different dimension dimensional directly
directory dirty disable disk dispatch distributed distribution diverged divide divisible division do
docstring documentation does doesn't doing domain don't done double driver dropped dst due dump
duplicate during e each early ecc either elapsed element ellipsis else empty enable enclosed
encoding encountered end endpoint enforce engine enough ensure enter entries entry enum environment
eof equal err errno estimated even event every exactly exceed except exception exclusive exec
executable execution exhausted exist exit exitcode expect expired explanation explicit export expr
expression extend extension extra extract f factor fail failure fall fallback fallen family far
fatal fault fell few field file filename fill find finish finite fix flag flash flat flatten flow fn
follow for forbidden form format found fraction fragmentation free frequency from fully func
function further fused fusion future gain gather gave generation get give given go going gone good
got greater grid group h had handle handler handling happen hard hardware has have having hbm header
heap heartbeat held hello help here higher hint hip hit hlo hold hook how however http hub huge hung
i identical identifier ids if ignored illegal immutable implement implementation import improve in
in-place in-use inappropriate inc include including incompatible incomplete inconsistent incorrect
increase increasing indentation indicates indices infer inferred information inherit init initial
initialise initialization initialize inner inplace inside install instance instantiate instead
instruction insufficient integer interface internal interpolation interpret interrupt interval into
invalid invoke ioctl ip is isn't issue it iterable iteration iterator its itself job join just k kb
keep kept key keyword kill killer kind know known kwarg larger largest late later latest layout lead
leaf leak least leaves legacy less let level library like limit line link list literal little loaded
location lock logged login long longer looks loop lost low lower m machine made main make malformed
malloc management manager manual many mapped mapping marked match matrices matrix maximum may meant
member merge mesh message metadata method might misaligned mismatch missing mix mlu mmap modified
modify modulo moment monitor more most mount move msg much multiple multiplied musa must mutable
mutated mutually n namespace ndarray ndim near need negative neither nested network never new next
nn non non-empty non-existent non-finite non-negative non-scalar non-singleton non-zero nonnegative
nor normal not note nothing now np npu number numeric numerical nvidia nvlink o obj object observed
occur occurred of offset often old once one one-dimensional only oom oops op open operand operation
operator ops optimization option optional or order ordinal original other otherwise out-of-memory
outside over overall overflow overridden override own p package packed paging pandas parallel parent
parse parser part partial partition pass password path pattern peer pending per perform performance
period permanent permission permitted permutation physical pickle pid pinned pip pipe pipeline
placeholder plain plan platform please plugin point pointer positional positive possibility possible
post potential power preallocated precision prefix present pressure prevent previous private
probably problem proceed process produce product profiler profiling program progress properly
properties property protocol provide providing proxy purpose pytorch pytree q quantization quantized
query quit quota quote r ragged raise raising ram ran random range ranks rather ray reach reached
read read-only ready real reason received recent recognized reconstruct recover recursion red reduce
reducing reduction refer reference refuse register regular relative release remaining remote remove
repeat replace replacement report representation representing request require requirement reserve
reset reshape resolve resource respectively response restart retries retry return rocm room root
rounded route row rule run-time runtime s said same saving scalar scaling scan schedule schema
scheme scope script search second see seek segment segmentation select semaphore send serialization
serialize series server service session set setting several share shared shm short should shouldn't
shut shutdown side signal signature simulated since single skip sleep slice slicing smaller smile so
socket soft software some something soon sort source space sparse spatial spec special specific
specification specified specify splice sql square ssl stack stacktrace stale stalled stand-in start
statically status still stop stopped storage store str strategy stream strictly stride structure
stuck subclass subprocess subscriptable subset subtype succeed success successful such supplied
supply support sure swap switch symbol symbolic symlink syntax sys system t table tag take temp
template temporaries temporarily temporary tensorrt terminate termination than that the their them
then there these they thing this those thread three threshold through thus timedelta timeout tip
title to together token too top-level total totalling toward trace traceback tracing transfer
transform transport transpose tree tried trigger triton trouble try tuple twice two two-dimensional
unable unallocated unauthorized unavailable unbatched uncorrectable undefined under understood
unexpected unhandled unhashable unimplemented uninitialized unique unit unknown unless unlike unpack
unpadded unreachable unrecognized unset unspecified unsupported until unused upgrade upper url usage
use user user-provided username using usually utilization v variable variant various vector version
very via virtual vllm vmap vmem vram vs w wait want warn warning was watchdog we well went were what
when where whether which while who whole whose why will window with within without work world would
wrap wrapped wrapper write writing written wrong x xs y yet you you're your zero zip
""".replace("\n", " ")

_ENDINGS = ("s", "es", "d", "ed", "ing", "ly")


def is_term(word: str) -> bool:
    return _is_in(_TERMS, word)


def is_word(word: str) -> bool:
    return _is_in(_PROSE, word) or _is_in(_TERMS, word)


def _is_in(words: str, word: str) -> bool:
    if " " in word or not (word.islower() or word.isupper() or word.istitle() or "'" in word):
        return False
    word = word.lower()
    if f" {word} " in words:
        return True
    stems = [word[: -len(end)] for end in _ENDINGS if word.endswith(end)]
    if word.endswith("ing"):
        stems.append(word[:-3] + "e")
    return any(len(stem) > 1 and f" {stem} " in words for stem in stems)
