// Sums and maxima over a workgroup of THREADS threads. All threads must call them, and all get the result.

var<workgroup> subgroup_results: array<f32, THREADS / 4u>;

fn publish(place: Place, subgroup_result: f32) {
    workgroupBarrier();
    if place.lane == 0u {
        subgroup_results[place.subgroup] = subgroup_result;
    }
    workgroupBarrier();
}

fn workgroup_sum(place: Place, value: f32) -> f32 {
    publish(place, subgroupAdd(value));
    var sum = 0.0;
    for (var subgroup = 0u; subgroup < place.subgroups; subgroup++) {
        sum += subgroup_results[subgroup];
    }
    return sum;
}

fn workgroup_max(place: Place, value: f32) -> f32 {
    publish(place, subgroupMax(value));
    var largest = value;
    for (var subgroup = 0u; subgroup < place.subgroups; subgroup++) {
        largest = max(largest, subgroup_results[subgroup]);
    }
    return largest;
}
